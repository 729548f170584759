// What the charts share. page.py joins the scripts into one module; each adds its kinds to `drawers`.

/** By kind: a function of the chart's element and its embedded JSON. */
const drawers = {};

const embedded = (name) => JSON.parse(document.getElementById(name).textContent);
const style = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Plotly reads a subset of HTML in its labels, so text from a user must pass through this. */
const literal = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

const column = (rows, key) => rows.map((row) => row[key]);
const distinct = (numbers) => [...new Set(numbers)].sort((a, b) => a - b);
const figures = (number, digits = 3) => String(Number(number.toPrecision(digits)));

function unpack(base64, Type = Float64Array) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return Array.from(new Type(bytes.buffer), (value) => (Number.isFinite(value) ? value : null));
}

function sizeUnit(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return { name: ["B", "KiB", "MiB", "GiB", "TiB"][power], size: 1024 ** power };
}

const rateUnit = (rate) => (rate >= 1e9 ? { name: "GB/s", size: 1e9 } : { name: "MB/s", size: 1e6 });
const inUnit = (value, unit) => `${figures(value / unit.size)} ${unit.name}`;
const sizeText = (bytes) => inUnit(bytes, sizeUnit(bytes));
const rateText = (rate) => inUnit(rate, rateUnit(rate));

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

/** Calls `show` with the first choice, and with each later one from a menu where there are several. */
function offer(parent, label, names, show) {
  if (names.length > 1) {
    const menu = add(parent, "select", { ariaLabel: label, onchange: () => show(menu.selectedIndex) });
    for (const name of names) add(menu, "option", { textContent: name });
  }
  return show(0);
}

function axis(title, more = {}) {
  return {
    title: { text: literal(title), standoff: 8, font: { size: 12.5 } },
    automargin: true,
    gridcolor: style("rule"),
    linecolor: style("rule"),
    zeroline: false,
    ticklabelstandoff: 4,
    exponentformat: "power",
    minexponent: 7,
    ...more,
  };
}

/** Draws into the chart's one plot, which is made on first use. */
function plot(chart, traces, layout, size = {}) {
  const element = chart.querySelector(".plot") ?? add(chart, "div", { className: "plot" });
  Object.assign(element.style, size);
  const common = {
    font: { family: style("sans"), size: 12, color: style("muted") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 8, r: 12, t: 8, b: 8 },
    showlegend: false,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "closest",
    hoverlabel: { bgcolor: style("panel"), bordercolor: style("rule"), font: { color: style("ink") } },
  };
  const config = { responsive: true, displayModeBar: false, showTips: false };
  return Plotly.newPlot(element, traces, { ...common, ...layout }, config);
}
