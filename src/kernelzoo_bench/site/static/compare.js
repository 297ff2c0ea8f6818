// Two commits of one machine and environment, from any of its branches.
"use strict";

const tracks = JSON.parse(document.getElementById("tracks")?.textContent ?? "[]");
const LETTERS = { s: "worse", f: "better", u: "unchanged", "?": "undecided", e: "the machine's", a: "accepted" };
const VERDICTS = ["failing", "worse", "undecided", "accepted", "better", "fixed", "the machine's", "recompiled", "not judged", "not comparable", "unchanged", "no step"];
const CODE_FACTS = {
  launches: "launches",
  registers: "registers",
  spilled_bytes: "spilled bytes",
  shared_bytes: "shared bytes",
  instructions: "instructions",
  wgmma: "wgmma",
  serialised: "serialised",
};
let turn = 0;

async function showComparison() {
  const mine = ++turn;
  const chosen = tracks.find(({ id }) => id === form.elements.track.value);
  const kin = tracks.filter(({ line }) => JSON.stringify(line) === JSON.stringify(chosen.line));
  const commits = new Map();
  for (const track of [chosen, ...kin]) {
    (await load(track.id)).forEach(([hash, date, subject], index) => {
      if (!commits.has(hash)) commits.set(hash, { hash, date, subject, track, index });
    });
  }
  if (mine !== turn) return;
  const own = [...commits.values()].filter(({ track }) => track === chosen);
  const listed = [...own.toReversed(), ...[...commits.values()].slice(own.length).toReversed()];
  const options = listed.map(({ hash, subject, date }) => [hash, `${hash.slice(0, 8)} ${subject.slice(0, 70) || day(date)}`]);
  const head = commits.get(offer("head", options, own.at(-1).hash));
  const base = commits.get(offer("base", options, (own[own.indexOf(head) - 1] ?? head).hash));
  const [before, after] = await Promise.all([base, head].map(casesAt));
  if (mine !== turn) return;

  const rows = [...after].flatMap(([name, now]) => (before.has(name) ? compared(before.get(name), now) : []));
  const counts = VERDICTS.map((verdict) => [rows.filter((row) => row.verdict === verdict).length, verdict]);
  const tally = counts.filter(([count]) => count).map((pair) => pair.join(" ")).join(", ");
  const apart = new Set([...before.keys(), ...after.keys()].filter((name) => before.has(name) !== after.has(name)));
  const unknown = ["base", "head"].filter((side) => choices.get(side) && !commits.has(choices.get(side)));
  const everything = form.elements.show.value === "all";
  const shown = rows.filter((row) => (everything || !["unchanged", "no step"].includes(row.verdict)) && passesFilter(`${row.side.kase.name} ${row.title}`));
  document.getElementById("comparison").replaceChildren(
    element("section", { className: "card" },
      ...unknown.map((side) => element("p", { className: "doubt" },
        `${choices.get(side).slice(0, 8)} has no results on this machine, so another commit is the ${side}.`)),
      ...[["Base", base], ["Head", head]].map(([side, { hash, subject }]) =>
        element("p", {}, `${side} `, commitLink(hash), ` ${subject}`)),
      element("h2", {}, base === head ? "Choose two commits." : tally || "These commits have no case in common."),
      element("p", { className: "note" }, apart.size ? `${apart.size} cases were measured at only one of them.` : ""),
      shown.length && base !== head ? table(shown) : "",
    ),
  );
}

async function casesAt({ track, index }) {
  const found = new Map();
  const ops = await Promise.all(track.ops.map((slug) => load(`${track.id}/${slug}`)));
  ops.forEach((op, number) => {
    const at = op.commits.indexOf(index);
    for (const kase of at < 0 ? [] : op.cases) {
      const side = { kase, at, track, slug: track.ops[number] };
      if (valueAt(kase.code, at) || kase.figures.some((metric) => point(metric, at))) found.set(kase.name, side);
    }
  });
  return found;
}

function point(metric, at) {
  const version = metric?.versions.find(({ values }) => values[at] !== null);
  const level = version?.merged?.includes(at) ? -1 : version?.levels.findIndex(([from, to]) => from <= at && at <= to);
  return version && { ...version, value: version.values[at], level };
}

// The verdicts were worked out when the site was published. This only looks one up.
function verdictOn(before, after, old, side) {
  if (before.version !== after.version) return "not comparable";
  if (after.value === false) return "failing";
  if (before.value === false) return "fixed";
  if (before.level < 0 || after.level < 0) return "not judged";
  if (old.track === side.track && before.level === after.level) {
    const confirmed = after.steps.some(({ at, outcome }) => outcome === "slower" && old.at < at && at <= side.at);
    return confirmed ? "worse" : "no step";
  }
  const [start, letters] = after.verdicts[old.track.id][after.level];
  return LETTERS[letters[before.level - start]] ?? "not judged";
}

function compared(old, side) {
  const rows = [];
  for (const metric of side.kase.figures.filter(({ derived }) => !derived)) {
    const before = point(old.kase.figures.find(({ key }) => key === metric.key), old.at);
    const after = point(metric, side.at);
    if (!before || !after) continue;
    const ratio = before.value > 0 && after.value > 0 ? after.value / before.value : null;
    rows.push({
      side,
      key: metric.key,
      title: metric.title,
      verdict: verdictOn(before, after, old, side),
      cells: [formatted(before.value, metric.unit), formatted(after.value, metric.unit), ratio ? percent(ratio) : ""],
      size: ratio ? Math.abs(Math.log(ratio)) : 1e3,
    });
  }
  if (["failing", "fixed"].includes(rows[0]?.verdict)) rows.length = 1;
  const code = codeChanges(valueAt(old.kase.code, old.at), valueAt(side.kase.code, side.at));
  if (code) rows.push({ side, key: "", title: "Compiled code", verdict: "recompiled", cells: [code], size: 0 });
  return rows;
}

function codeChanges(before, after) {
  if (!before || !after) return "";
  const unmatched = [...before];
  const texts = after.map((kernel) => {
    const index = unmatched.findIndex(({ name }) => name === kernel.name);
    if (index < 0) return `new: ${kernel.name}`;
    const [old] = unmatched.splice(index, 1);
    const facts = [
      ...Object.entries(kernel.tiles ?? {}).map(([name, value]) => [name, old.tiles?.[name] ?? value, value]),
      ...Object.entries(CODE_FACTS).map(([key, name]) => [name, old[key], kernel[key]]),
    ].filter(([, a, b]) => a !== b).map(([name, a, b]) => `${name} ${a} → ${b}`);
    const text = facts.join(", ") || (old.digest === kernel.digest ? "" : "different machine code");
    return text && `${kernel.name}: ${text}`;
  });
  return [...texts, ...unmatched.map(({ name }) => `gone: ${name}`)].filter(Boolean).join("; ");
}

function table(rows) {
  const ranked = rows.toSorted((a, b) => VERDICTS.indexOf(a.verdict) - VERDICTS.indexOf(b.verdict) || b.size - a.size);
  const body = element("tbody");
  for (const { side, key, title, verdict, cells } of ranked) {
    const query = { track: side.track.id, case: side.kase.name, figure: key };
    const wide = cells.length === 1 ? { colSpan: 3, className: "wraps" } : {};
    body.append(element("tr", {},
      element("td", {}, element("span", { className: `pill ${verdict}` }, verdict)),
      element("td", { className: "wraps" }, link(`ops/${side.slug}.html`, query, side.kase.name)),
      element("td", {}, title),
      ...cells.map((text) => element("td", wide, text)),
    ));
  }
  const header = ["Verdict", "Case", "Metric", "Base", "Head", "Change"].map((text) => element("th", {}, text));
  const head = element("thead", {}, element("tr", {}, ...header));
  return element("div", { className: "scroll" }, element("table", { className: "text" }, head, body));
}

if (form) startControls(showComparison);
