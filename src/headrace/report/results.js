// Previews of results: a line, or a map for each layer.

const DIVERGING = [[0, "#8c510a"], [0.25, "#d8b365"], [0.5, "#f3f1e7"], [0.75, "#5ab4ac"], [1, "#01665e"]];
const COLOUR_BAR = { orientation: "h", y: 1, yanchor: "bottom", thickness: 9, outlinewidth: 0, nticks: 6, ypad: 4 };

function drawLine(chart, x, y, xTitle, yTitle, bands = []) {
  const color = style("accent");
  const alone = y.map((_, place) => (y[place - 1] ?? y[place + 1] ?? null) === null);
  const line = {
    x,
    y,
    mode: y.some((value, place) => value !== null && alone[place]) ? "lines+markers" : "lines",
    line: { color, width: y.length > 1000 ? 1 : 1.75 },
    marker: { size: alone.map((is) => (is ? 5 : 0)), line: { width: 0 } },
    hovertemplate: "%{x}, %{y:.5g}<extra></extra>",
  };
  const band = {
    x: bands.flatMap(([left, right]) => [left, right, right, left, null]),
    y: bands.flatMap(([, , low, high]) => [low, low, high, high, null]),
    mode: "none",
    fill: "toself",
    fillcolor: color,
    opacity: 0.35,
    hoverinfo: "skip",
  };
  const layout = { xaxis: axis(xTitle, { showgrid: false }), yaxis: axis(yTitle), annotations: emptiness(y) };
  return plot(chart, [line, band], layout);
}

function emptiness(values) {
  const note = { text: "Every value here is NaN", xref: "paper", yref: "paper", x: 0.5, y: 0.5, showarrow: false };
  return values.every((value) => value === null) ? [note] : [];
}

/** Colours span the 2nd to the 98th percentile; values well to both sides of zero get a scale centred on it. */
function colours(values) {
  const sorted = Float64Array.from(values.filter((value) => value !== null)).sort();
  const at = (share) => sorted[Math.round(share * (sorted.length - 1))];
  const [zmin, zmax] = at(0.02) < at(0.98) ? [at(0.02), at(0.98)] : [at(0), at(1)];
  const reach = Math.max(-zmin, zmax);
  if (Math.min(-zmin, zmax) > reach / 10) return { zmin: -reach, zmax: reach, colorscale: DIVERGING };
  return { colorscale: "Viridis", showscale: sorted.length > 0, ...(zmin < zmax && { zmin, zmax }) };
}

function drawMap(chart, layer, x, y, values) {
  const trace = {
    type: "heatmap",
    x,
    y,
    z: y.map((_, row) => values.slice(row * x.length, (row + 1) * x.length)),
    ...colours(values),
    colorbar: { ...COLOUR_BAR, title: { text: literal(layer.title), side: "top" } },
    hoverongaps: false,
    hovertemplate: "%{z:.5g} at %{x}, %{y}<extra></extra>",
  };
  const shape = Math.abs((y.at(-1) - y[0]) / (x.at(-1) - x[0]));
  const toScale = shape > 1 / 8 && shape < 8;
  const frame = { showgrid: false, showline: true, mirror: true, exponentformat: "none", tickangle: 0 };
  // Plotly's automatic margins misplace the titles of axes that are held to scale.
  Object.assign(frame, { constrain: "domain", automargin: false, ticks: "" });
  const digits = Math.max(...[y[0], y.at(-1)].map((end) => Math.round(end).toLocaleString("en").length), 4);
  const margin = { l: 32 + 7 * digits, r: 12, t: 70, b: 60 };
  const across = margin.l + margin.r;
  const height = toScale ? Math.min((chart.clientWidth - across) * shape, 480) : 320;
  const size = {
    height: `${Math.max(height, 100) + margin.t + margin.b}px`,
    maxWidth: toScale ? `${Math.max(height / shape + across, 300)}px` : "",
  };
  // Coordinates grow upwards, whichever way the rows run; bare positions count from the top.
  const yaxis = { ...frame, autorange: layer.y.positions ? "reversed" : true, ...(toScale && { scaleanchor: "x" }) };
  const xaxis = axis(layer.x.title, { ...frame, nticks: 5 });
  xaxis.title.standoff = 24;
  const layout = { xaxis, yaxis: axis(layer.y.title, yaxis), margin };
  return plot(chart, [trace], { ...layout, annotations: emptiness(values) }, size);
}

/** The layer's facts and histogram, below its map, in place of the last layer's. */
function describeMap(chart, { facts = {}, histogram }) {
  chart.querySelector("dl")?.remove();
  const list = add(chart, "dl");
  for (const [name, text] of Object.entries(facts)) {
    add(list, "dt", { textContent: name });
    add(list, "dd", { textContent: text });
  }
  if (!histogram) return;
  const { counts, labels, ends } = histogram;
  const [most, total] = [Math.max(...counts), counts.reduce((sum, count) => sum + count)];
  add(list, "dt", { textContent: "Histogram" });
  const cell = add(list, "dd");
  const bars = add(cell, "div", { className: "histogram", role: "img", ariaLabel: `From ${ends.join(" to ")}` });
  for (const [bin, count] of counts.entries()) {
    const bar = add(bars, "i", { title: `${labels[bin]}: ${figures((100 * count) / total)}%` });
    bar.style.backgroundSize = `100% ${count ? `max(${(100 * count) / most}%, 1px)` : 0}`;
  }
  const scale = add(cell, "div", { className: "ends" });
  for (const end of ends) add(scale, "span", { textContent: end });
}

drawers.line = (chart, { x, y, x_title, y_title, bands }) =>
  drawLine(chart, unpack(x), unpack(y), x_title, y_title, bands);

drawers.map = (chart, { layers }) => {
  if (layers.length === 1) add(chart, "p", { textContent: layers[0].name });
  return offer(chart, "Layer", column(layers, "name"), (choice) => {
    const layer = layers[choice];
    const [x, values] = [unpack(layer.x.values), unpack(layer.values, Float32Array)];
    const drawn = layer.y
      ? drawMap(chart, layer, x, unpack(layer.y.values), values)
      : drawLine(chart, x, values, layer.x.title, layer.title);
    describeMap(chart, layer);
    return drawn;
  });
};
