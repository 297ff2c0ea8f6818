/* Generated from the stored results by kernelzoo. Do not edit. */
// Two commits of one machine and environment, from any of its branches.
"use strict";

const tracks = JSON.parse(document.getElementById("tracks")?.textContent ?? "[]");
const LETTERS = { s: "worse", f: "better", u: "unchanged", "?": "undecided", e: "the machine's", a: "accepted", g: "the upgrade's" };
const VERDICTS = ["failing", "worse", "the upgrade's", "differs", "undecided", "accepted", "better", "fixed", "the machine's", "recompiled", "not judged", "not comparable", "unchanged", "no step"];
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
const QUIET = ["unchanged", "no step"];

async function showComparison() {
  const mine = ++turn;
  const asked = ["head", "base"].map((side) => choices.get(side)).filter(Boolean);
  const chosen = await trackFor(asked);
  const other = tracks.find(({ id, line }) => id === form.elements.from.value && !sameLine(line, chosen.line));
  const [heads, bases] = await Promise.all([chosen, other ?? chosen].map(commitsOf));
  if (mine !== turn) return;
  const problems = [];
  const pick = (side, { commits, options }, fallback) => {
    const text = choices.get(side);
    const found = text ? startingWith(text, commits.keys()) : [fallback.hash];
    // The defaults change with later results, so the address names both commits.
    if (found.length === 1) choose(side, found[0]);
    else problems.push(`${text.slice(0, 8)} ${found.length ? "is the start of several commits" : "has no results"} on this machine, so another commit is the ${side}.`);
    return commits.get(offer(side, options, fallback.hash));
  };
  form.elements.track.value = chosen.id;
  choose("track", chosen.id);
  const head = pick("head", heads, heads.own.at(-1));
  const usual = other ? bases.commits.get(head.hash) ?? bases.own.at(-1) : heads.own[heads.own.indexOf(head) - 1] ?? head;
  const base = pick("base", bases, usual);
  const same = !other && base.hash === head.hash;
  const [after, before] = await Promise.all([casesAt(head, head.track), casesAt(base, other ? base.track : head.track, base.track)]);
  const settings = [base, head].map(({ track, environment }) => `${track.line[0]}, ${environment}`);
  if (settings[0] !== settings[1]) problems.push(`These are two ${base.track.line[0] === head.track.line[0] ? "environments" : "machines"}, so a difference may be theirs: ${settings.join(" → ")}.`);
  if (mine !== turn) return;

  const only = { case: choices.get("case"), op: choices.get("op") };
  const within = (side) => (!only.case || side.kase.name === only.case) && (!only.op || side.slug === only.op);
  const matches = (row) => within(row.side) && passesFilter(`${searchWords(row.side)} ${row.title} ${row.verdict} ${base.hash} ${head.hash}`);
  const rows = [...after].flatMap(([name, now]) => (before.has(name) ? compared(before.get(name), now) : [])).filter(matches);
  const apart = [...alone(before, after, "base only"), ...alone(after, before, "head only")].filter(matches);
  const counts = VERDICTS.map((verdict) => [rows.filter((row) => row.verdict === verdict).length, verdict]);
  const tally = counts.filter(([count]) => count).map((pair) => pair.join(" ")).join(", ");
  const show = form.elements.show.value;
  const shown = show === "apart" ? apart : rows.filter((row) => show === "all" || !QUIET.includes(row.verdict));
  const narrowed = only.case || only.op;
  const nothing = choices.has("q") ? `Nothing that both measured matches “${choices.get("q")}”.` : "These commits have no case in common.";
  document.getElementById("comparison").replaceChildren(
    element("section", { className: "card" },
      ...problems.map((text) => element("p", { className: "doubt" }, text)),
      ...[["Base", base, before], ["Head", head, after]].map(([side, { hash, subject, date }, cases]) =>
        element("p", {}, `${side} `, commitLink(hash), ` ${subject} `, element("span", { className: "note" }, [day(date), ...cardsOf(cases)].join(" · ")))),
      element("h2", {}, same ? "Choose two commits." : tally || nothing),
      element("p", { className: "note" }, ...(narrowed ? [`Only ${narrowed}. `, change({ case: "", op: "" }, "Show every case")] : [])),
      element("p", { className: "note" }, ...(apart.length ? [`${apart.length} measured at only one of them. `, show === "apart" ? "" : change({ show: "apart" }, "List them")] : [])),
      shown.length && !same ? table(shown) : "",
    ),
  );
}

function sameLine(line, other) {
  return JSON.stringify(line) === JSON.stringify(other);
}

// Returns the commits of a machine and environment on any branch, this track's first.
async function commitsOf(chosen) {
  const commits = new Map();
  for (const track of [chosen, ...tracks.filter(({ line }) => sameLine(line, chosen.line))]) {
    for (const [hash, date, subject, environment] of (await loadTrack(track.id))[0]) {
      if (!commits.has(hash)) commits.set(hash, { hash, date, subject, environment, track });
    }
  }
  const own = [...commits.values()].filter(({ track }) => track === chosen);
  const listed = [...own.toReversed(), ...[...commits.values()].slice(own.length).toReversed()];
  const text = ({ hash, subject, date }) => `${hash.slice(0, 8)} ${hash.includes("-") ? "before the upgrade" : subject.slice(0, 70) || day(date)}`;
  return { commits, own, options: listed.map((commit) => [commit.hash, text(commit)]) };
}

function change(wanted, text) {
  const query = new URLSearchParams(choices);
  for (const [name, value] of Object.entries(wanted)) value ? query.set(name, value) : query.delete(name);
  return link("compare.html", query, text);
}

// A link that names commits and no machine means the first machine that has them.
async function trackFor(starts) {
  for (const track of choices.has("track") || !starts.length ? [] : tracks) {
    const hashes = (await loadTrack(track.id))[0].map(([hash]) => hash);
    if (starts.every((start) => startingWith(start, hashes).length)) return track;
  }
  return tracks.find(({ id }) => id === form.elements.track.value);
}

// A commit that several branches share is read from the first of `candidates` that has it.
async function casesAt({ hash }, ...candidates) {
  const found = new Map();
  for (const track of candidates) {
    const [commits, ...ops] = await loadTrack(track.id, track.ops);
    const index = commits.findIndex(([own]) => own === hash);
    if (index < 0) continue;
    ops.forEach((op, number) => {
      const at = op.commits.indexOf(index);
      for (const kase of at < 0 ? [] : op.cases) {
        const side = { kase, at, hash, track, slug: track.ops[number], called: op.called, kernels: op.kernels };
        if (valueAt(kase.code, at) || kase.figures.some((metric) => point(metric, at))) found.set(kase.name, side);
      }
    });
    break;
  }
  return found;
}

function cardsOf(cases) {
  return new Set([...cases.values()].map(({ kase, at }) => valueAt(kase.cards, at)).filter(Boolean));
}

function codeOf({ kase, at, kernels }) {
  return valueAt(kase.code, at)?.map(([number, launches]) => ({ ...kernels[number], launches }));
}

function searchWords(side) {
  const { kase, called } = side;
  const kernels = codeOf(side)?.map(({ name }) => name) ?? [];
  return [kase.name, called, ...kernels, ...(kase.newest?.seconds.map(([name]) => name) ?? [])].join(" ");
}

function alone(cases, others, verdict) {
  return [...cases.values()].filter(({ kase }) => !others.has(kase.name)).map((side) => {
    const metric = side.kase.figures.find((own) => point(own, side.at));
    const value = metric ? formatted(point(metric, side.at).value, metric.unit) : "";
    return { side, key: metric?.key, title: metric?.title ?? "Compiled code", verdict, cells: verdict === "base only" ? [value, "", ""] : ["", value, ""], size: 0 };
  });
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
  // Across machines or parallel environments there is no verdict, only the figures.
  if (!after.verdicts[old.track.id]) return before.value === after.value ? "unchanged" : "differs";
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
  const code = codeChanges(codeOf(old), codeOf(side));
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
    const query = { track: side.track.id, case: side.kase.name, ...(key && { figure: key }), at: side.hash };
    const wide = cells.length === 1 ? { colSpan: 3, className: "wraps" } : {};
    body.append(element("tr", {},
      element("td", {}, element("span", { className: `pill ${verdict}` }, verdict)),
      element("td", { className: "wraps case" }, link(`ops/${side.slug}.html`, query, side.kase.name)),
      element("td", {}, title),
      ...cells.map((text) => element("td", wide, text)),
    ));
  }
  const header = ["Verdict", "Case", "Metric", "Base", "Head", "Change"].map((text) => element("th", {}, text));
  const head = element("thead", {}, element("tr", {}, ...header));
  return element("div", { className: "scroll" }, element("table", { className: "text comparison" }, head, body));
}

if (form) {
  // Another machine has other commits.
  form.elements.track.addEventListener("change", () => ["base", "head"].forEach((side) => choose(side, "")));
  form.elements.from.addEventListener("change", () => choose("base", ""));
  startControls(showComparison, () => document.getElementById("comparison").replaceChildren());
}
