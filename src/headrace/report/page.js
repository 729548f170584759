// Brings the page to life: the copy buttons, then each chart in turn.

for (const block of document.querySelectorAll(".command, #methods")) {
  const [code, button] = [block.querySelector("code, p"), block.querySelector("button")];
  button.onclick = () => {
    // The clipboard interface is absent from a page served over plain HTTP; a selection can be copied anywhere.
    getSelection().selectAllChildren(code);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
}

const charts = embedded("charts");
for (const [place, chart] of document.querySelectorAll(".chart").entries()) {
  await new Promise((resume) => setTimeout(resume)); // The page stays alive to scrolling meanwhile.
  try {
    await drawers[chart.dataset.kind](chart, charts[place]);
  } catch (error) {
    add(chart, "p", { textContent: `This chart cannot be drawn: ${error.message}` });
    console.error(error);
  }
}
document.body.dataset.drawn = "true";
