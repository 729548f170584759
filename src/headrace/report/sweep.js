// A sweep's charts. A mark is one combination of settings, as sweep.py describes it.

const wrapped = (words) => literal(words).replace(/(readers?), /, "$1,<br>");

function timedText(mark) {
  const range = `, ${rateText(mark.low)} to ${rateText(mark.high)} in ${mark.trials} trials`;
  return `<b>${rateText(mark.rate)}</b>${mark.trials > 1 ? range : ""}<br>${wrapped(mark.words)}`;
}

/** Logarithmic, with ticks at powers of two. */
function batchAxis(marks) {
  const powers = marks.map((mark) => Math.log2(mark.batch_bytes));
  const [low, high] = [Math.round(Math.min(...powers)), Math.round(Math.max(...powers))];
  const step = Math.ceil((high - low + 1) / 6);
  const tickvals = [];
  for (let power = low; power <= high; power += step) tickvals.push(2 ** power);
  const range = [low - 0.7, high + 0.7].map((power) => power * Math.log10(2));
  return axis("Batch size", { type: "log", tickvals, ticktext: tickvals.map(sizeText), range });
}

/** A trace of `key` against the batch size. */
function byBatch(marks, key, unit, describe, more) {
  return {
    x: column(marks, "batch_bytes"),
    y: marks.map((mark) => mark[key] / unit.size),
    hovertext: marks.map(describe),
    hoverinfo: "text",
    mode: "markers",
    cliponaxis: false,
    ...more,
  };
}

const pale = (color) => ({ marker: { color, size: 6, opacity: 0.3 }, showlegend: false });
const joined = (name, color) => ({ name, mode: "lines+markers", line: { color, width: 2 }, marker: { size: 7 } });

drawers.throughput = (chart, { all, best, chosen }) => {
  const unit = rateUnit(Math.max(...column(all, "high")));
  const routes = [["device", "Decoded on the GPU", "accent"], ["host", "Decoded on the CPU", "second"]];
  const traces = routes.flatMap(([route, name, colour]) => {
    const [others, own] = [all, best].map((marks) => marks.filter((mark) => mark.decode === route));
    const error_y = {
      array: own.map((mark) => (mark.high - mark.rate) / unit.size),
      arrayminus: own.map((mark) => (mark.rate - mark.low) / unit.size),
      thickness: 1.2,
      width: 3,
    };
    return [
      byBatch(others, "rate", unit, timedText, pale(style(colour))),
      byBatch(own, "rate", unit, timedText, { ...joined(name, style(colour)), error_y }),
    ];
  });
  const ring = { symbol: "circle-open", size: 17, color: style("ink"), line: { width: 1.5 } };
  traces.push(byBatch(chosen, "rate", unit, timedText, { name: "Chosen", marker: ring }));
  const yaxis = axis(unit.name, { rangemode: "tozero" });
  return plot(chart, traces, { xaxis: batchAxis(all), yaxis, showlegend: true });
};

drawers.memory = (chart, { all, best, too_large }) => {
  const unit = sizeUnit(Math.max(...all.flatMap((mark) => [mark.host, mark.device])));
  const sides = [["device", "GPU memory", "accent"], ["host", "Host memory", "second"]];
  const traces = sides
    .filter(([side]) => all.some((mark) => mark[side]))
    .flatMap(([side, name, colour]) => {
      const describe = (mark) => `<b>${sizeText(mark[side])}</b><br>${wrapped(mark.words)}`;
      return [
        byBatch(all, side, unit, describe, pale(style(colour))),
        byBatch(best, side, unit, describe, joined(name, style(colour))),
      ];
    });
  const crosses = { name: "Did not fit", marker: { symbol: "x", size: 8, color: style("bad") } };
  const onAxis = too_large.map((mark) => ({ ...mark, floor: 0 }));
  traces.push(byBatch(onAxis, "floor", unit, (mark) => wrapped(mark.words), crosses));
  const yaxis = axis(unit.name, { rangemode: "tozero" });
  return plot(chart, traces, { xaxis: batchAxis([...all, ...too_large]), yaxis, showlegend: true });
};

drawers.heat = (chart, { cells }) => {
  const [readers, depths] = ["readers", "prefetch"].map((key) => distinct(column(cells, key)));
  const fastest = Math.max(...column(cells, "rate"));
  const unit = rateUnit(fastest);
  const grid = (value) =>
    depths.map((depth) =>
      readers.map((count) => {
        const cell = cells.find((mark) => mark.prefetch === depth && mark.readers === count);
        return cell ? value(cell) : null;
      }),
    );
  const trace = {
    type: "heatmap",
    z: grid((cell) => cell.rate / unit.size),
    text: grid((cell) => figures(cell.rate / unit.size)).map((row) => row.map((text) => text ?? "")),
    texttemplate: "%{text}",
    textfont: { size: readers.length > 8 ? 9 : 12 },
    hovertext: grid(timedText),
    hoverinfo: "text",
    hoverongaps: false,
    zmin: 0,
    zmax: fastest / unit.size,
    colorscale: [[0, "#eaf4f7"], [0.5, "#8cc6d6"], [1, "#0a5a72"]],
    colorbar: { title: { text: unit.name }, thickness: 10, outlinewidth: 0 },
    xgap: 3,
    ygap: 3,
  };
  const steps = (title, values) =>
    axis(title, { tickvals: [...values.keys()], ticktext: values, ticks: "", showgrid: false, fixedrange: true });
  return plot(chart, [trace], { xaxis: steps("Readers", readers), yaxis: steps("Prefetch", depths) });
};

drawers.scaling = (chart, { steps }) => {
  const x = column(steps, "workers");
  const ideal = { name: "Ideal", x, y: x, mode: "lines", line: { color: style("overhead"), dash: "dot" } };
  const measured = {
    ...joined("Measured, with efficiency", style("accent")),
    x,
    y: column(steps, "speedup"),
    mode: "lines+markers+text",
    text: steps.map((step) => `${Math.round(100 * step.efficiency)}%`),
    textposition: "bottom center",
    hovertext: steps.map((step) => rateText(step.bytes_per_second)),
    hoverinfo: "text",
  };
  const layout = { xaxis: axis("Workers", { tickvals: x }), yaxis: axis("Speed-up", { rangemode: "tozero" }) };
  return plot(chart, [{ ...ideal, hoverinfo: "skip" }, measured], { ...layout, showlegend: true });
};

drawers.roofline = (chart, { kernels, peak_flops, peak_bytes_per_second }) => {
  const ridge = peak_flops / peak_bytes_per_second;
  const intensities = column(kernels, "flops_per_byte");
  const x = [Math.min(ridge / 10, ...intensities) / 4, ridge, Math.max(ridge * 4, ...intensities) * 4];
  const y = x.map((intensity) => Math.min(intensity * peak_bytes_per_second, peak_flops) / 1e9);
  const roof = { x, y, mode: "lines", line: { color: style("overhead"), width: 2.5 }, hoverinfo: "skip" };
  const marks = {
    x: intensities,
    y: kernels.map((kernel) => kernel.flops_per_second / 1e9),
    text: kernels.map((kernel) => literal(kernel.name.slice(0, 40))),
    mode: "markers+text",
    textposition: "middle right",
    cliponaxis: false,
    marker: { color: style("accent"), size: 10 },
    hovertemplate: "%{text}<br>%{y:,.0f} GFLOP/s at %{x:.3g} per byte<extra></extra>",
  };
  const decades = { type: "log", dtick: 1, tickformat: ",~r" };
  const xaxis = axis("Operations per byte of memory traffic", decades);
  return plot(chart, [roof, marks], { xaxis, yaxis: axis("GFLOP/s", decades) });
};
