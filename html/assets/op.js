/* Generated from the stored results by kernelzoo. Do not edit. */
// An op's page: one machine and one case at a time.
"use strict";

let turn = 0;
let drawn = "";

async function showOp() {
  const mine = ++turn;
  const track = form.elements.track.value;
  applyFilters();
  const [everyCommit, op] = await Promise.all([load(track), load(`${track}/${form.dataset.op}`)]);
  if (mine !== turn) return;
  const commits = op.commits.map((index) => everyCommit[index]);
  const name = offer("case", op.cases.map((kase) => [kase.name, kase.label]), likeliest(op.cases).name);
  const kase = op.cases.find((own) => own.name === name);
  const metricOf = (wanted) => kase.figures.find(({ key }) => key === wanted);
  const metric = metricOf(offer("figure", kase.figures.map(({ key, title }) => [key, title])));
  const axes = kase.params.map(([axis]) => axis).filter((axis) => neighbours(op.cases, kase, axis).length > 1);
  const over = offer("x", axes.map((axis) => [axis, axis]));
  for (const row of document.querySelectorAll("[data-case]")) {
    row.classList.toggle("chosen", row.dataset.case === name);
  }
  document.getElementById(window.Plotly ? "charts" : "no-charts").hidden = false;
  const picture = JSON.stringify([track, name, metric?.key, over, tone("card")]);
  if (!window.Plotly || picture === drawn) return;
  drawn = picture;

  const onPoint = (at) => {
    choose("at", commits[at][0]);
    describePoint(track, kase, metric, commits, at);
  };
  const pinned = commits.findIndex(([hash]) => hash === choices.get("at"));
  describePoint(track, kase, metric, commits, pinned < 0 ? commits.length - 1 : pinned);
  const shown = { kase, commits, onPoint };
  drawHistory("history", { ...shown, metric });
  drawHistory("memory", { ...shown, metric: metricOf("track_peak_memory") });
  drawHistory("error", { ...shown, metric: metricOf("track_error") });
  drawScaling({ cases: neighbours(op.cases, kase, over), over, metric });
  drawRoofline({ cases: op.cases, chosen: kase, bandwidth: op.bandwidth });
}

// A case that has regressed, or else the last that has peers and results, which is the largest.
function likeliest(cases) {
  const steps = (kase) => kase.figures.filter((f) => !f.derived).flatMap((f) => f.versions.at(-1).steps);
  return (
    cases.find((kase) => steps(kase).some(({ outcome }) => ["slower", "failing"].includes(outcome))) ??
    cases.findLast((kase) => kase.newest?.seconds.length > 2 && kase.figures.length) ??
    cases.find((kase) => kase.figures.length) ??
    cases[0]
  );
}

function neighbours(cases, kase, axis) {
  const others = ({ params }) => JSON.stringify(params.map(([name, value]) => name === axis || value));
  return cases.filter((own) => others(own) === others(kase));
}

function describePoint(track, kase, metric, commits, at) {
  const [hash, date, subject] = commits[at];
  const version = metric?.versions.find(({ values }) => values[at] !== null);
  const facts = [day(date), version && formatted(version.values[at], metric.unit), valueAt(kase.cards, at)];
  const steps = version?.steps.filter((step) => step.at === at) ?? [];
  const query = { track, base: commits[at - 1]?.[0] ?? "", head: hash };
  document.getElementById("point").replaceChildren(
    commitLink(hash),
    ` ${subject} `,
    element("span", { className: "note" }, `${facts.filter(Boolean).join(" · ")} `),
    link("compare.html", query, "Compare"),
    ...steps.flatMap((step) => [
      element("br"),
      element("span", { className: `pill ${step.outcome}` }, stepText(step)),
      ` ${step.causes.join("; ")}`,
    ]),
  );
}

document.addEventListener("click", (event) => {
  const row = event.target.closest("tr[data-case] a")?.closest("tr");
  if (!row || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  choose("case", row.dataset.case);
  showOp().then(() => form.scrollIntoView());
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", showOp);
startControls(showOp);
