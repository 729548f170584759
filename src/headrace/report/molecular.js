// The plots of the molecular workloads. molecular.py makes their JSON.

const PALE_TO_DARK = [[0, "#bfe0e8"], [0.5, "#2f95b3"], [1, "#0a2f57"]];
const DARK_TO_PALE = [[0, "#24485a"], [0.5, "#3fa3c2"], [1, "#eefaff"]];

const upright = (title) => ({ thickness: 9, outlinewidth: 0, title: { text: literal(title), side: "right" } });

drawers.profile = (chart, { lines, x_title, y_title }) => {
  const traces = lines.map(({ name, x, y, text }, place) => ({
    x: unpack(x),
    y: unpack(y, Float32Array),
    text: text?.map(literal),
    name: literal(name),
    mode: unpack(x).length === 1 ? "markers" : "lines",
    line: { color: style(lines.length === 1 ? "accent" : STORE_COLOURS[place]), width: 1.5 },
    hovertemplate: `${text ? "%{text}" : "%{x}"}, %{y:.4g}<extra></extra>`,
  }));
  const layout = { xaxis: axis(x_title, { showgrid: false }), yaxis: axis(y_title), showlegend: lines.length > 1 };
  return plot(chart, traces, { ...layout, annotations: emptiness(traces.flatMap(({ y }) => y)) });
};

drawers.density = (chart, { x, y, values, x_title, y_title, title, square, most, tick, logarithmic }) => {
  const [xs, ys, all] = [unpack(x), unpack(y), unpack(values, Float32Array)];
  const rows = (flat) => ys.map((_, row) => flat.slice(row * xs.length, (row + 1) * xs.length));
  const powers = [0, 1, 2, 3, 4, 5, 6, 7, 8];
  const trace = {
    type: "heatmap",
    x: xs,
    y: ys,
    z: rows(logarithmic ? all.map((value) => value && Math.log10(value)) : all),
    customdata: rows(all),
    ...(most && { zmin: 0, zmax: most }),
    colorscale: matchMedia("screen and (prefers-color-scheme: dark)").matches ? DARK_TO_PALE : PALE_TO_DARK,
    colorbar: {
      ...upright(title),
      ...(logarithmic && { tickvals: powers, ticktext: powers.map((power) => (10 ** power).toLocaleString("en")) }),
    },
    hoverongaps: false,
    hovertemplate: "%{customdata:.4g} at %{x}, %{y}<extra></extra>",
  };
  const frame = { showline: true, mirror: true, constrain: "domain", automargin: false, ...(tick && { dtick: tick }) };
  const layout = {
    xaxis: axis(x_title, frame),
    yaxis: axis(y_title, { ...frame, ...(square && { scaleanchor: "x" }) }),
    margin: { l: 62, r: 84, t: 8, b: 52 },
    annotations: emptiness(all),
  };
  const side = Math.min(chart.clientWidth - 146, 360);
  return plot(chart, [trace], layout, { height: `${side + 60}px`, maxWidth: square ? `${side + 146}px` : "" });
};

drawers.points = (chart, { x, y, values, x_title, y_title, title }) => {
  const xs = unpack(x, Float32Array);
  const trace = {
    x: xs,
    y: unpack(y, Float32Array),
    mode: "markers",
    marker: { color: unpack(values), colorscale: "Viridis", size: xs.length > 500 ? 4 : 7, colorbar: upright(title) },
    hovertemplate: "%{x:.4g}, %{y:.4g} at %{marker.color}<extra></extra>",
  };
  return plot(chart, [trace], { xaxis: axis(x_title), yaxis: axis(y_title), annotations: emptiness(xs) });
};

drawers.columns = (chart, { names, values, x_title, y_title, lying }) => {
  const [places, lengths] = [names.map((_, place) => place), unpack(values)];
  const trace = {
    type: "bar",
    ...(lying ? { x: lengths, y: places, orientation: "h" } : { x: places, y: lengths }),
    marker: { color: style("accent") },
    hovertemplate: `%{${lying ? "x" : "y"}:.4g}<extra></extra>`,
  };
  const step = lying ? 1 : Math.ceil(names.length / 15);
  const tickvals = places.filter((place) => place % step === 0);
  const named = axis(x_title, { showgrid: false, tickvals, ticktext: tickvals.map((place) => literal(names[place])) });
  const layout = lying
    ? { xaxis: axis(y_title), yaxis: { ...named, autorange: "reversed" } }
    : { xaxis: named, yaxis: axis(y_title) };
  return plot(chart, [trace], { ...layout, annotations: emptiness(lengths) }, lying ? { height: "340px" } : {});
};

drawers.structures = (chart, { pictures }) => {
  const grid = add(chart, "div", { className: "thumbnails" });
  grid.style.gridTemplateColumns = "repeat(auto-fill, minmax(170px, 1fr))";
  for (const { image, smiles, label } of pictures) {
    const cell = add(grid, "div");
    const picture = add(cell, "img", { src: `data:image/svg+xml;base64,${image}`, alt: smiles, title: smiles });
    Object.assign(picture.style, { display: "block", width: "100%", borderRadius: "6px" });
    add(cell, "small", { textContent: label });
  }
};

/** One plot for each store of an `each` run, and a menu to choose among them. */
drawers.choice = (chart, { names, charts }) => {
  if (names.length === 1) add(chart, "p", { textContent: names[0] });
  return offer(chart, "Store", names, (choice) => {
    chart.querySelector(".thumbnails")?.remove();
    return drawers[charts[choice].kind](chart, charts[choice]);
  });
};
