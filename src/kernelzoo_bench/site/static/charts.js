// The charts of an op's page, drawn with Plotly.
"use strict";

const PEER_COLOURS = [
  "#e8862d", "#2aa789", "#b267d6", "#d45087", "#a58a2c", "#4aa8c9", "#7a9a01", "#c0603f",
  "#8c7ae6", "#6b8e8e", "#e03c3c", "#d9b310", "#9c5f8e", "#4caf50", "#e58fc0", "#8d7358",
];
const PEERS = JSON.parse(form.dataset.peers);
const BAND_DEVIATIONS = 2;

function tone(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

// Plotly reads its texts as a kind of HTML, and fills in what looks like %{this}.
function plain(text) {
  return String(text).replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);
}

function clipped(text, length = 60) {
  return text.length > length ? `${text.slice(0, length - 1)}…` : text;
}

// A point's `customdata` is its place among `choices`. A click or an arrow key hands one to `onChoice`.
async function draw(id, { title, note = "", traces, x, y, shapes = [], annotations = [], legend = false, choices, chosen, onChoice }) {
  const figure = document.getElementById(id);
  figure.hidden = false;
  figure.querySelector("figcaption").textContent = title;
  figure.querySelector(".note").textContent = note;
  const axis = ({ title, ...rest }) => ({
    title: { text: plain(title ?? ""), standoff: 6 },
    gridcolor: tone("rule"),
    zeroline: false,
    automargin: true,
    ...rest,
  });
  const layout = {
    xaxis: axis(x),
    yaxis: axis(y),
    shapes,
    annotations,
    showlegend: legend,
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    margin: { l: 10, r: 10, t: 10, b: 10 },
    font: { color: tone("faint"), family: "system-ui, sans-serif" },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    hovermode: "closest",
    hoverlabel: { align: "left", bgcolor: tone("card"), font: { color: tone("text") } },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
  const settings = { responsive: true, displayModeBar: false, showTips: false };
  const chart = figure.querySelector("div");
  chart.ariaLabel = title;
  chart.onkeydown = (event) => {
    const now = choices.indexOf(chosen);
    const next = { ArrowLeft: now - 1, ArrowRight: now + 1, Home: 0, End: choices.length - 1 }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    if (next in choices) onChoice(choices[next]);
  };
  await Plotly.react(chart, traces, layout, settings);
  chart.removeAllListeners("plotly_click");
  chart.on("plotly_click", ({ points: [{ customdata }] }) => customdata in choices && onChoice(choices[customdata]));
}

function ring(x, y) {
  const marker = { symbol: "circle-open", size: 19, color: tone("text"), line: { width: 2 } };
  return { name: "selected", x: [x], y: [y], mode: "markers", marker, hoverinfo: "skip", showlegend: false };
}

// Says which commit a case's newest results are from, unless that is the machine's newest.
function olderCommit({ newest }, everyCommit) {
  return newest && newest.commit < everyCommit.length - 1 ? everyCommit[newest.commit][0].slice(0, 8) : "";
}

function olderNote(cases, everyCommit) {
  const older = cases.map((kase) => olderCommit(kase, everyCommit)).filter(Boolean);
  const which = older.length === cases.length ? "All" : `${older.length} of ${cases.length}`;
  return older.length ? ` ${which} are from an older commit: ${[...new Set(older)].slice(0, 4).join(", ")}.` : "";
}

function hide(id) {
  document.getElementById(id).hidden = true;
}

function hover(lines) {
  return lines.filter(Boolean).map((line) => plain(clipped(line))).join("<br>");
}

const STEP_MARKS = {
  slower: ["bad", "triangle-up"],
  failing: ["bad", "x"],
  faster: ["good", "triangle-down"],
  recovered: ["doubt", "triangle-up-open"],
};

function stepText(step) {
  return `${step.outcome}${step.ratio === null ? "" : ` ${percent(step.ratio)}`}`;
}

// `commits` are the op's, as [hash, date, subject]. `runs`, `selected` and what `onPoint` hears are indices of them.
function drawHistory(id, { metric, kase, commits, runs, selected, onPoint }) {
  if (!metric) return hide(id);
  const place = new Map(runs.map((at, position) => [at, position]));
  const numbers = metric.versions.flatMap((v) => v.values).filter((v) => typeof v === "number");
  const [low, high] = [Math.min, Math.max].map((pick) => numbers.reduce((a, b) => pick(a, b), numbers[0] ?? 0));
  const [scale, unit] = unitFor(Math.max(-low, high), metric.unit);
  const traces = [];
  const shapes = [];
  for (const version of metric.versions) {
    const label = (at) => {
      const [hash, date, subject] = commits[at];
      const steps = version.steps.filter((step) => step.at === at);
      const causes = steps.flatMap((step) => [stepText(step), ...step.causes]);
      const value = formatted(version.values[at], metric.unit);
      return hover([value, `${hash.slice(0, 8)}  ${day(date)}`, subject, valueAt(kase.cards, at), ...causes]);
    };
    const height = (at) => (version.values[at] === false ? high : version.values[at]) / scale;
    const points = (name, at, style) => ({
      name,
      x: at.map((n) => place.get(n)),
      customdata: at.map((n) => place.get(n)),
      y: at.map(height),
      hovertext: at.map(label),
      hoverinfo: "text",
      mode: "markers",
      ...style,
    });
    const where = (test) => [...version.values.keys()].filter((n) => test(version.values[n]));
    const merged = version.merged ?? [];
    const measured = where((value) => typeof value === "number").filter((at) => !merged.includes(at));
    const steps = version.steps.filter(({ at }) => version.values[at] !== null);
    traces.push(...bands(version, scale, place));
    traces.push(points("merged", merged, { marker: { color: tone("faint"), symbol: "circle-open", size: 7 } }));
    traces.push(points("points", measured, {
      mode: "lines+markers",
      line: { color: tone("link"), width: 1.2 },
      marker: { size: measured.length > 200 ? 3 : 7 },
    }));
    const cross = { color: tone("bad"), symbol: "x", size: 10 };
    traces.push(points("failures", where((value) => value === false), { marker: cross }));
    const marks = steps.map((step) => STEP_MARKS[step.outcome] ?? ["faint", "diamond-open"]);
    const color = marks.map(([name]) => tone(name));
    const marker = { color, symbol: marks.map(([, symbol]) => symbol), size: 13 };
    traces.push(points("steps", steps.map((step) => step.at), { marker }));
    if (version.values[selected] !== null && place.has(selected)) traces.push(ring(place.get(selected), height(selected)));
    steps.forEach(({ at }, n) => {
      const line = { color: color[n], width: 1, dash: "dot" };
      shapes.push({ type: "line", x0: place.get(at), x1: place.get(at), yref: "paper", y0: 0, y1: 1, line, layer: "below" });
    });
  }
  const upgrades = [...runs.keys()].filter((n) => n && commits[runs[n]][3] !== commits[runs[n - 1]][3]);
  const annotations = upgrades.map((n) => ({
    x: n - 0.5, y: 1, yref: "paper", yanchor: "top", xanchor: "left", showarrow: false, text: "upgrade",
    hovertext: hover([commits[runs[n - 1]][3], `→ ${commits[runs[n]][3]}`]),
  }));
  for (const { x } of annotations) shapes.push({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: tone("faint"), width: 1 } });
  // An axis that spans only the noise would make a steady series look wild.
  const margin = Math.max(0, 0.05 * Math.abs(high) - (high - low) / 2);
  const span = [low - margin, high + margin].map((value) => value / scale);
  traces.push({ x: [0, 0], y: span, mode: "markers", marker: { opacity: 0 }, hoverinfo: "skip" });
  const width = document.getElementById("charts").clientWidth / (id === "history" ? 1 : 2);
  const every = Math.ceil(runs.length / Math.max(3, Math.floor(width / 120)));
  const ticks = [...runs.keys()].filter((n) => (runs.length - 1 - n) % every === 0);
  const edge = Math.max(0.5, runs.length / 60);
  draw(id, {
    choices: runs,
    chosen: selected,
    onChoice: onPoint,
    title: `${metric.title} by commit`,
    note: historyNote(metric),
    traces,
    shapes,
    annotations,
    x: {
      tickvals: ticks,
      ticktext: ticks.map((n) => `${day(commits[runs[n]][1])}<br>${plain(commits[runs[n]][0].slice(0, 8))}`),
      tickangle: 0,
      range: [-edge, runs.length - 1 + edge],
      showgrid: false,
    },
    y: { title: unit, exponentformat: "e", rangemode: low >= 0 ? "nonnegative" : "normal" },
  });
}

function bands({ levels, noise, quartiles }, scale, place) {
  const look = { name: "band", mode: "lines", fill: "toself", hoverinfo: "skip", line: { width: 0 } };
  const box = (from, to, low, high) => ({
    x: [place.get(from) - 0.4, place.get(to) + 0.4, place.get(to) + 0.4, place.get(from) - 0.4, null],
    y: [...[low, low, high, high].map((value) => value / scale), null],
  });
  const spread = Math.exp(BAND_DEVIATIONS * noise);
  const boxes = noise
    ? levels.map(([from, to, level]) => box(from, to, level / spread, level * spread))
    : (quartiles ?? []).map(([at, low, high]) => box(at, at, low, high));
  const [x, y] = ["x", "y"].map((axis) => boxes.flatMap((own) => own[axis]));
  return boxes.length ? [{ ...look, x, y, fillcolor: "rgba(110, 150, 210, 0.25)" }] : [];
}

function historyNote(metric) {
  const { noise, quartiles } = metric.versions.at(-1);
  const notes = [metric.sign < 0 ? "Higher is better." : ""];
  if (noise) notes.push(`The band is ±${(100 * BAND_DEVIATIONS * noise).toFixed(1)}%, twice this series' noise.`);
  if (noise === null) notes.push("Too few commits to show the noise between runs.");
  if (quartiles?.length) notes.push("A band holds the middle half of one run's samples.");
  if (metric.versions.length > 1) notes.push("The line breaks where the benchmark itself changed.");
  return notes.join(" ").trim();
}

// `cases` differ only in the parameter `over`.
function drawScaling({ cases, chosen, over, metric, everyCommit, onCase }) {
  if (!over) return hide("scaling");
  const size = (kase) => new Map(kase.params).get(over);
  const numeric = cases.every((kase) => Number(size(kase)) > 0);
  const ordered = numeric ? cases.toSorted((a, b) => size(a) - size(b)) : cases;
  const lines = new Map();
  ordered.forEach((kase, position) => {
    const own = kase.figures.find(({ key }) => key === metric?.key)?.versions.at(-1);
    const alone = [["ours", own?.values.findLast((value) => value !== null)]];
    for (const [name, value] of kase.newest?.seconds ?? alone) {
      if (typeof value !== "number") continue;
      if (!lines.has(name)) lines.set(name, []);
      lines.get(name).push({ x: numeric ? Number(size(kase)) : position, value, kase });
    }
  });
  const timed = cases.some((kase) => kase.newest);
  const base = timed ? "seconds" : metric?.unit;
  const values = [...lines.values()].flat().map(({ value }) => value);
  if (!values.length) return hide("scaling");
  const [scale, unit] = unitFor(Math.min(...values), base);
  const traces = [...lines].map(([name, points]) => ({
    name: plain(name),
    x: points.map(({ x }) => x),
    y: points.map(({ value }) => value / scale),
    customdata: points.map(({ kase }) => ordered.indexOf(kase)),
    hovertext: points.map(({ value, kase }) => hover([`${name}: ${formatted(value, base)}`, kase.label, olderCommit(kase, everyCommit)])),
    hoverinfo: "text",
    mode: numeric ? "lines+markers" : "markers",
    marker: { size: numeric ? 6 : 10 },
    line: name === "ours" ? { color: tone("link"), width: 3 }
      : name === "eager" ? { color: tone("faint"), width: 1.2, dash: "dot" }
      : { color: PEER_COLOURS[PEERS.indexOf(name) % PEER_COLOURS.length], width: 1.5 },
  }));
  const own = lines.get("ours")?.find(({ kase }) => kase === chosen);
  if (own) traces.push(ring(own.x, own.value / scale));
  const tickvals = ordered.map((kase, position) => (numeric ? Number(size(kase)) : position));
  draw("scaling", {
    title: `${timed ? "Latency" : metric.title} over ${over}`,
    note: `The newest results, with the other parameters as in the chosen case.${olderNote(cases, everyCommit)}`,
    choices: ordered,
    chosen,
    onChoice: onCase,
    traces,
    legend: timed,
    x: { title: over, type: numeric ? "log" : "linear", tickvals, ticktext: ordered.map((k) => plain(clipped(size(k), 16))) },
    y: values.every((value) => value > 0) ? logAxis(unit, values) : { title: unit },
  });
}

function logAxis(title, values) {
  const decades = Math.log10(Math.max(...values) / Math.min(...values));
  return { title, type: "log", tickformat: "~g", ...(decades > 2.5 ? { dtick: 1 } : decades > 0.6 && { dtick: "D2" }) };
}

// An op with no matrix FLOPs has one roof, the bandwidth, and is drawn against its bytes.
function drawRoofline({ cases, chosen, bandwidth, everyCommit, onCase }) {
  const known = cases.filter(({ newest }) => newest?.floor && newest.bytes);
  if (!known.length) return hide("roofline");
  const gemms = known.every(({ newest }) => newest.flops);
  const work = ({ newest }) => (gemms ? newest.flops / 1e12 : newest.bytes / 1e9);
  const place = ({ newest }) => (gemms ? newest.flops / newest.bytes : newest.bytes / 2 ** 20);
  const seconds = ({ newest }) => new Map(newest.seconds).get("ours");
  known.sort((a, b) => place(a) - place(b));
  const peak = Math.max(...known.map((kase) => work(kase) / kase.newest.floor));
  const roof = (x) => (gemms ? Math.min(peak, (x * bandwidth) / 1e12) : peak);
  const [left, right] = [Math.min(...known.map(place)) / 1.5, Math.max(...known.map(place))];
  // Beyond the last case the roof is known only if it is flat by then.
  const knee = gemms ? (peak * 1e12) / bandwidth : left;
  const corners = [left, Math.max(left, Math.min(knee, right)), right * (knee < 0.98 * right ? 1.5 : 1)];
  const unit = gemms ? "TFLOP/s" : "GB/s";
  const rates = known.map((kase) => work(kase) / seconds(kase));
  const label = (kase, n) => {
    const share = Math.round((100 * kase.newest.floor) / seconds(kase));
    return hover([`${formatted(rates[n], unit)}, ${share}% of its ceiling`, kase.label, olderCommit(kase, everyCommit)]);
  };
  draw("roofline", {
    title: "Roofline",
    note: `The roof is what this card was measured to reach.${olderNote(known, everyCommit)}`,
    choices: known,
    chosen,
    onChoice: onCase,
    traces: [
      { name: "roof", x: corners, y: corners.map(roof), mode: "lines", hoverinfo: "skip", line: { color: tone("faint") } },
      {
        name: "cases",
        x: known.map(place),
        y: rates,
        customdata: [...known.keys()],
        hovertext: known.map(label),
        hoverinfo: "text",
        mode: "markers",
        marker: { color: tone("link"), size: 7, line: { width: 0 } },
      },
      ...(known.includes(chosen) ? [ring(place(chosen), rates[known.indexOf(chosen)])] : []),
    ],
    x: logAxis(gemms ? "FLOPs per byte" : "MiB moved", corners),
    y: logAxis(unit, [...rates, peak]),
  });
}
