// The stores of an `each` run, side by side: their lines, their spreads, and small maps on one scale.

const STORE_COLOURS = ["read", "download", "compute", "write", "upload", "commit", "decode", "overhead"];
const VIRIDIS = [[0, "#440154"], [0.25, "#3b528b"], [0.5, "#21918c"], [0.75, "#5ec962"], [1, "#fde725"]];

/** A few stores have a colour each. Many share one, and a menu picks one out. */
drawers.lines = (chart, { lines, x_title, y_title }) => {
  const few = lines.length <= STORE_COLOURS.length;
  const traces = lines.map(({ name, x, y }, place) => {
    const values = unpack(y, Float32Array);
    return {
      x: unpack(x),
      y: values,
      name: literal(name),
      mode: values.length === 1 ? "markers" : "lines",
      line: { color: style(few ? STORE_COLOURS[place] : "accent"), width: few ? 1.5 : 1 },
      opacity: few ? 1 : Math.max(0.1, 2 / Math.sqrt(lines.length)),
      hovertemplate: "%{fullData.name}<br>%{x}, %{y:.5g}<extra></extra>",
    };
  });
  const layout = () => ({ xaxis: axis(x_title, { showgrid: false }), yaxis: axis(y_title) });
  if (few) {
    const key = add(chart, "div", { className: "key" });
    lines.forEach(({ name }, place) => {
      const entry = add(key, "span");
      add(entry, "i").style.background = style(STORE_COLOURS[place]);
      entry.append(name);
    });
    return plot(chart, traces, layout());
  }
  return offer(chart, "Store to pick out", ["Pick out a store", ...column(lines, "name")], (choice) => {
    const picked = { ...traces[choice - 1], opacity: 1, line: { color: style("second"), width: 2.5 } };
    return plot(chart, choice ? [...traces, picked] : traces, layout());
  });
};

drawers.spread = (chart, { names, low, middle, high, y_title }) => {
  const [lows, middles, highs] = [low, middle, high].map((values) => unpack(values));
  const [color, many] = [style("accent"), names.length > 40];
  const trace = {
    x: names.map((_, place) => place),
    y: middles,
    text: names.map(literal),
    customdata: lows.map((value, place) => [value, highs[place]]),
    mode: "markers",
    marker: { color: many ? style("second") : color, size: many ? 4 : 8 },
    error_y: {
      array: highs.map((value, place) => value - middles[place]),
      arrayminus: lows.map((value, place) => middles[place] - value),
      color,
      thickness: many ? 0.6 : 1.5,
      width: 0,
    },
    hovertemplate: "%{text}<br>%{y:.5g} (%{customdata[0]:.4g} to %{customdata[1]:.4g})<extra></extra>",
  };
  const step = Math.ceil(names.length / Math.max(chart.clientWidth / 40, 1));
  const tickvals = trace.x.filter((place) => place % step === 0);
  const short = (name) => literal(name.length > 18 ? `${name.slice(0, 8)}…${name.slice(-9)}` : name);
  const xaxis = axis("", { showgrid: false, tickvals, ticktext: tickvals.map((place) => short(names[place])) });
  return plot(chart, [trace], { xaxis, yaxis: axis(y_title), annotations: emptiness(middles) });
};

/** The colour at a share of a scale, as red, green, blue and alpha. */
function blend(scale, share) {
  const upper = Math.max(scale.findIndex(([stop]) => stop >= share), 1);
  const [[from, a], [to, b]] = [scale[upper - 1], scale[upper]];
  const channel = (hex, place) => parseInt(hex.slice(place, place + 2), 16);
  const weight = (share - from) / (to - from);
  return [...[1, 3, 5].map((place) => channel(a, place) * (1 - weight) + channel(b, place) * weight), 255];
}

drawers.maps = (chart, { layers }) => {
  const pixels = layers.map((layer) => unpack(layer.values, Float32Array));
  const all = pixels.flat();
  const { colorscale, ...range } = colours(all);
  const only = all.find((value) => value !== null) ?? 0;
  const { zmin = only, zmax = only } = range;
  const scale = Array.isArray(colorscale) ? colorscale : VIRIDIS;
  const key = add(chart, "div", { className: "scale" });
  add(key, "span", { textContent: layers[0].title });
  add(key, "span", { textContent: figures(zmin) });
  add(key, "i").style.background = `linear-gradient(to right, ${scale.map(([, colour]) => colour)})`;
  add(key, "span", { textContent: figures(zmax) });
  const grid = add(chart, "div", { className: "thumbnails" });
  layers.forEach(({ name, width }, number) => {
    const [cell, height] = [add(grid, "div"), pixels[number].length / width];
    const image = new ImageData(width, height);
    pixels[number].forEach((value, place) => {
      const share = Math.min(Math.max((value - zmin) / (zmax - zmin || 1), 0), 1);
      if (value !== null) image.data.set(blend(scale, share), 4 * place);
    });
    const canvas = add(cell, "canvas", { width, height, ariaLabel: name, className: height > 1 ? "" : "strip" });
    canvas.getContext("2d").putImageData(image, 0, 0);
    add(cell, "small", { textContent: name });
  });
};
