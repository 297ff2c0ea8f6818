/* Generated from the stored results by kernelzoo. Do not edit. */
// An op's page: one machine and one case at a time.
"use strict";

let turn = 0;
let drawn = "";

async function showOp() {
  const mine = ++turn;
  const track = form.elements.track.value;
  applyFilters();
  const [everyCommit, op] = await loadTrack(track, [form.dataset.op]);
  if (mine !== turn) return;
  const commits = op.commits.map((index) => everyCommit[index]);
  const asked = choices.get("case");
  const label = (kase) => kase.label + (kase.retired ? " (no longer measured)" : "");
  const name = offer("case", op.cases.map((kase) => [kase.name, label(kase)]), likeliest(op.cases).name);
  notice("case", ...(asked && asked !== name ? [`${asked} has no results on this machine, so this is another case.`] : []));
  const kase = op.cases.find((own) => own.name === name);
  const metricOf = (wanted) => kase.figures.find(({ key }) => key === wanted);
  const metric = metricOf(offer("figure", kase.figures.map(({ key, title }) => [key, title])));
  const axes = kase.params.map(([axis]) => axis).filter((axis) => neighbours(op.cases, kase, axis).length > 1);
  const over = offer("x", axes.map((axis) => [axis, axis]));
  // The defaults change with later results, so the address names what is shown.
  choose("track", track);
  if (!asked) choose("case", name);
  for (const row of document.querySelectorAll("[data-case]")) {
    row.classList.toggle("chosen", row.dataset.case === name);
  }

  const runs = runsOf(kase, metric, commits);
  const [pinned] = choices.has("at") ? startingWith(choices.get("at"), runs.map((at) => commits[at][0])) : [];
  const selected = pinned ? commits.findIndex(([hash]) => hash === pinned) : runs.at(-1);
  const missing = choices.has("at") && !pinned;
  notice("at", ...(missing ? [`${choices.get("at").slice(0, 8)} did not measure this, so the newest run is selected.`] : []));
  describePoint({ track, kase, metric, commits, runs, at: selected });

  document.getElementById(window.Plotly ? "charts" : "no-charts").hidden = false;
  const picture = JSON.stringify([track, name, metric?.key, over, selected, tone("card")]);
  if (!window.Plotly || picture === drawn) return;
  drawn = picture;
  const onCase = (other) => select({ case: other.name, at: "" });
  for (const [id, own] of [["history", metric], ["memory", metricOf("track_peak_memory")], ["error", metricOf("track_error")]]) {
    const ownRuns = runsOf(kase, own, commits);
    // A run may have stored this metric and not the chosen one.
    const onPoint = (at) => select({ at: commits[at][0], ...(!runs.includes(at) && { figure: own.key }) });
    drawHistory(id, { metric: own, kase, commits, runs: ownRuns, selected, onPoint });
  }
  const shown = { chosen: kase, everyCommit, onCase };
  drawScaling({ ...shown, cases: neighbours(op.cases, kase, over), over, metric });
  drawRoofline({ ...shown, cases: op.cases, bandwidth: op.bandwidth });
}

function select(wanted) {
  for (const [name, value] of Object.entries(wanted)) choose(name, value);
  return redraw();
}

function clearOp() {
  drawn = "";
  document.getElementById("charts").hidden = true;
}

// Returns the indices of the commits that measured a metric, or without one the case's kernels.
function runsOf(kase, metric, commits) {
  const has = (at) => (metric ? metric.versions.some(({ values }) => values[at] !== null) : valueAt(kase.code, at));
  return [...commits.keys()].filter(has);
}

// A case that has regressed, or else the one with the longest history, and of those the last with peers.
function likeliest(cases) {
  const steps = (kase) => kase.figures.filter((f) => !f.derived).flatMap((f) => f.versions.at(-1).steps);
  const worth = (kase) => [
    !kase.retired,
    steps(kase).some(({ outcome }) => ["slower", "failing"].includes(outcome)),
    kase.figures[0]?.versions.at(-1).values.filter((value) => value !== null).length ?? 0,
    kase.newest?.seconds.length > 2,
  ];
  const better = (a, b) => worth(a).map((own, n) => own - worth(b)[n]).find(Boolean) > 0;
  return cases.reduce((best, kase) => (better(best, kase) ? best : kase));
}

function neighbours(cases, kase, axis) {
  const others = ({ params }) => JSON.stringify(params.map(([name, value]) => name === axis || value));
  return cases.filter((own) => others(own) === others(kase));
}

function describePoint({ track, kase, metric, commits, runs, at }) {
  const caption = document.getElementById("point");
  if (at === undefined) return caption.replaceChildren();
  const [hash, date, subject] = commits[at];
  const version = metric?.versions.find(({ values }) => values[at] !== null);
  const facts = [day(date), version && formatted(version.values[at], metric.unit), valueAt(kase.cards, at)];
  const steps = version?.steps.filter((step) => step.at === at) ?? [];
  const aside = version?.merged ?? [];
  const previous = runs.findLast((run) => run < at && (aside.includes(at) || !aside.includes(run)));
  const query = { track, base: commits[previous]?.[0], head: hash, case: kase.name, show: "all" };
  caption.replaceChildren(
    commitLink(hash),
    ` ${subject} `,
    element("span", { className: "note" }, `${[...facts, aside.includes(at) && "on a merged branch"].filter(Boolean).join(" · ")} `),
    previous === undefined ? "" : link("compare.html", query, "Compare"),
    ...steps.flatMap((step) => [
      element("br"),
      element("span", { className: `pill ${step.outcome}` }, stepText(step)),
      ` ${step.causes.join("; ")}`,
    ]),
  );
}

// Many cases share a kernel's constants, so the page takes them from the data when they are opened.
async function showConstants(details) {
  const group = details.closest("tbody[data-case]");
  if (!group || details.children.length > 1) return;
  const [, op] = await loadTrack(group.closest("[data-track]").dataset.track, [form.dataset.op]);
  const [, newest] = op.cases.find(({ name }) => name === group.dataset.case).code.findLast(([, own]) => own?.length);
  const compiled = newest.map(([number]) => op.kernels[number]).filter(({ digest }) => digest);
  // The fields of a record, such as TILE.stages, share a line.
  const lines = new Map();
  for (const [name, value] of Object.entries(compiled[[...group.querySelectorAll("details")].indexOf(details)].tiles)) {
    const [, record = "", field] = name.match(/^(?:(.*)\.)?(.*)$/s);
    lines.set(record, [...(lines.get(record) ?? []), `${field} ${value}`]);
  }
  const texts = [...lines].map(([record, fields]) => (record && `${record}: `) + fields.join(", "));
  details.replaceChildren(details.firstChild, ...texts.map((text) => element("div", {}, text)));
}

document.addEventListener("toggle", ({ target }) => showConstants(target), true);
document.addEventListener("click", (event) => {
  const row = event.target.closest("tr[data-case] a")?.closest("tr");
  if (!row || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  select({ case: row.dataset.case, at: "" }).then(() => form.scrollIntoView());
});
// A commit that was selected in one case or machine need not be in the next.
for (const name of ["case", "track"]) form.elements[name].addEventListener("change", () => choose("at", ""));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => redraw());
startControls(showOp, clearOp);
