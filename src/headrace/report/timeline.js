// The timeline, from the embedded trace.json. A stage is one broken line, so many thousand spans stay quick.

/** Each worker with its name and tracks, and each track with its name and spans. */
function readTrace() {
  const [workers, tracks] = [new Map(), new Map()];
  for (const event of embedded("trace").traceEvents) {
    if (event.ph === "X") tracks.get(event.tid).spans.push(event);
    else if (event.name === "process_name") workers.set(event.pid, { name: event.args.name, tracks: [] });
    else if (event.name === "thread_name") {
      tracks.set(event.tid, { name: event.args.name, spans: [] });
      workers.get(event.pid).tracks.push(tracks.get(event.tid));
    }
  }
  return [...workers.values()].filter((worker) => worker.tracks.length);
}

function spanText(title, { dur, args }) {
  const which = ["part", "batch"].filter((key) => args[key] >= 0).map((key) => `${key} ${args[key]}`);
  const size = args.bytes ? [sizeText(args.bytes)] : [];
  return `<b>${literal(title)}</b> ${figures(dur / 1000)} ms<br>${literal([...which, ...size].join(", "))}`;
}

function stageTrace(tracks, [stage, title], unitMicroseconds, rowPixels) {
  const trace = { x: [], y: [], hovertext: [], hoverinfo: "text", mode: "lines", name: stage };
  tracks.forEach((track, row) => {
    for (const span of track.spans.filter((event) => event.name === stage)) {
      const text = spanText(title, span);
      trace.x.push(...[0, 0.5, 1].map((share) => (span.ts + share * span.dur) / unitMicroseconds), null);
      trace.y.push(row, row, row, null);
      trace.hovertext.push(text, text, text, "");
    }
  });
  return { ...trace, line: { color: style(stage), width: rowPixels * 0.75, simplify: false } };
}

drawers.timeline = (chart, { stages }) => {
  const workers = readTrace();
  if (!workers.length) return add(chart, "p", { textContent: "No batch finished, so there is nothing to show." });
  const spans = workers.flatMap((worker) => worker.tracks.flatMap((track) => track.spans));
  const end = spans.reduce((latest, span) => Math.max(latest, span.ts + span.dur), 1);
  const [unit, unitMicroseconds] = end < 2e6 ? ["Milliseconds", 1e3] : ["Seconds", 1e6];
  const present = stages.filter(([stage]) => spans.some((span) => span.name === stage));
  const key = add(chart, "div", { className: "key" });
  for (const [stage, title] of present) {
    const entry = add(key, "span");
    add(entry, "i").style.background = style(stage);
    entry.append(title);
  }
  return offer(chart, "Worker", column(workers, "name"), (choice) => {
    const { tracks } = workers[choice];
    const rowPixels = tracks.length > 24 ? 13 : 22;
    const traces = present.map((stage) => stageTrace(tracks, stage, unitMicroseconds, rowPixels));
    const yaxis = axis("", {
      tickvals: [...tracks.keys()],
      ticktext: tracks.map((track) => literal(track.name)),
      tickfont: { size: Math.min(12, rowPixels - 3) },
      range: [tracks.length - 0.5, -0.5],
      fixedrange: true,
      showgrid: false,
    });
    const xaxis = axis(`${unit} from the first read`, { range: [0, end / unitMicroseconds] });
    return plot(chart, traces, { xaxis, yaxis, minreducedheight: 2 }, { height: `${tracks.length * rowPixels + 64}px` });
  });
};
