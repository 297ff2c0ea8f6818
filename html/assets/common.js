/* Generated from the stored results by kernelzoo. Do not edit. */
// What every page uses. Text from results only ever enters a page as a text node.
"use strict";

const root = document.body.dataset.root;
const form = document.querySelector(".controls");

// The address holds every choice, so that a copied link shows the same.
const choices = new URLSearchParams(location.search);

function choose(name, value) {
  if (value) choices.set(name, value);
  else choices.delete(name);
  const query = choices.toString();
  history.replaceState(null, "", location.pathname + (query && `?${query}`) + location.hash);
}

let redraw;

// `show` may fail to load its data. Then `clear` removes what belongs to an earlier choice.
function startControls(show, clear = () => {}) {
  redraw = async () => {
    keepChoicesInLinks();
    notice("failure");
    try {
      await show();
    } catch (error) {
      clear();
      notice("failure", `${error.message} `, element("button", { onclick: redraw }, "Try again"));
    }
    keepChoicesInLinks();
  };
  followTrack();
  for (const field of form.elements) {
    restore(field);
    field.addEventListener(field.type === "search" ? "input" : "change", () => {
      choose(field.name, field.value);
      if (field.name === "track") notice("track");
      redraw();
    });
  }
  form.addEventListener("submit", (event) => event.preventDefault());
  form.hidden = false;
  redraw();
}

// Shows a line of its own under the controls, or without any text removes it.
function notice(id, ...children) {
  document.getElementById(`notice-${id}`)?.remove();
  if (children.length) form.after(element("p", { id: `notice-${id}`, className: "doubt", role: "status" }, ...children));
}

// A track's id is its machine's name and a hash. A branch's goes when that is merged.
function sameMachine(id, other) {
  return id.replace(/-\w+$/, "") === other.replace(/-\w+$/, "");
}

function followTrack() {
  const [wanted, options] = [choices.get("track"), [...form.elements.track.options]];
  if (!wanted || options.some(({ value }) => value === wanted)) return;
  const heir = options.find(({ value }) => sameMachine(value, wanted));
  choose("track", heir?.value);
  notice("track", heir ? `This link's branch or environment is gone, so this is ${heir.text}.` : "This link's machine has no results here.");
}

// Returns the commits whose hash starts with `text`.
function startingWith(text, hashes) {
  // A commit that was measured on both sides of an upgrade has a suffix the first time.
  const [start, suffix = ""] = text.trim().toLowerCase().split("-");
  return [...new Set(hashes)].filter((hash) => hash.startsWith(start) && (hash.split("-")[1] ?? "") === suffix);
}

function restore(field, fallback = field.options?.[0]?.value ?? "") {
  const wanted = choices.get(field.name);
  const known = wanted !== null && (!field.options || [...field.options].some((o) => o.value === wanted));
  field.value = known ? wanted : fallback;
  return field.value;
}

// Takes [value, text] pairs, and returns the chosen value.
function offer(name, options, fallback) {
  const field = form.elements[name];
  field.replaceChildren();
  for (const [value, text] of options) field.add(new Option(text, value));
  field.parentElement.hidden = options.length < 2 && name !== "base" && name !== "head";
  return restore(field, fallback);
}

function keepChoicesInLinks() {
  for (const link of document.querySelectorAll("a[data-keeps]")) {
    const kept = ["track", "q"].filter((name) => choices.has(name));
    link.search = new URLSearchParams(kept.map((name) => [name, choices.get(name)]));
  }
}

function passesFilter(text) {
  const words = form.elements.q.value.toLowerCase().split(/\s+/);
  // The pages hold only the start of a commit's hash, as in names.py.
  return words.every((word) => [word, word.replace(/^([0-9a-f]{12})[0-9a-f]+$/, "$1")].some((own) => text.toLowerCase().includes(own)));
}

function applyFilters(alsoWanted = () => true) {
  const track = form.elements.track.value;
  for (const section of document.querySelectorAll("[data-track]")) {
    section.hidden = track !== "" && section.dataset.track !== track;
  }
  const wordsOfCase = new Map();
  for (const item of document.querySelectorAll("[data-filtered]")) {
    const cells = item.cells ? [...item.cells] : [item];
    // A case has a row in several of a card's tables, and only the first has its words.
    const words = item.dataset.filtered || wordsOfCase.get(item.dataset.case);
    if (item.dataset.case) wordsOfCase.set(item.dataset.case, words);
    // What a group's items have in common stands once, on the group.
    const shared = [item.closest("[data-case]")?.dataset.case, item.closest("[data-group]")?.dataset.group];
    const text = [words, ...shared, cells[0].title, ...cells.map((cell) => cell.textContent)].join(" ");
    item.hidden = !(passesFilter(text) && alsoWanted(item));
  }
  const hasMatch = (part) => part.querySelector("[data-filtered]:not([hidden])");
  for (const group of document.querySelectorAll("[data-group]")) group.hidden = !hasMatch(group);
  const query = form.elements.q.value.trim();
  const none = query && ![...document.querySelectorAll("[data-track]:not([hidden])")].some(hasMatch);
  notice("filter", ...(none ? [`Nothing on this page matches “${query}”.`] : []));
}

const loading = new Map();
// New after a failure, so that a second try asks the server and not a cache.
let attempt = "";

function load(key) {
  if (!loading.has(key)) {
    const entry = {};
    entry.promise = new Promise((resolve, reject) => {
      const done = () => {
        script.remove();
        if (entry.file) return resolve(entry.file);
        forget(key);
        reject(new Error(`Could not load data/${key}.js.`));
      };
      const src = `${root}data/${key}.js?v=${document.body.dataset.version}${attempt}`;
      const script = element("script", { src, onload: done, onerror: done });
      document.head.append(script);
    });
    loading.set(key, entry);
  }
  return loading.get(key).promise;
}

function forget(...keys) {
  for (const key of keys) loading.delete(key);
  attempt = `-${Date.now()}`;
}

// See packing.py.
function unpacked(texts, keys, body) {
  const unpack = (value) => {
    if (typeof value === "string") return texts[value];
    if (Array.isArray(value)) return value.map(unpack);
    if (value === null || typeof value !== "object") return value;
    const [[number, values]] = Object.entries(value);
    return Object.fromEntries(keys[number].map((key, at) => [key, unpack(values[at])]));
  };
  return unpack(body);
}

// Each file under data/ calls this. An op's file leaves out what its cases would repeat.
function kernelzooData(key, packed, edition) {
  const data = unpacked(...packed);
  for (const figure of (data.cases ?? []).flatMap(({ figures }) => figures)) {
    Object.assign(figure, data.metrics[figure.metric]);
    figure.versions = figure.versions.map((version) => ({ noise: null, steps: [], ...version }));
  }
  if (loading.has(key)) loading.get(key).file = { data, edition };
}

// Returns a track's commits and then those ops, all from one publication.
async function loadTrack(track, slugs = []) {
  const keys = [track, ...slugs.map((slug) => `${track}/${slug}`)];
  for (let tries = 0; tries < 2; tries++) {
    const files = await Promise.all(keys.map(load));
    if (files.every(({ edition }) => edition === files[0].edition)) return files.map(({ data }) => data);
    forget(...keys);
  }
  throw new Error("The site is being published again.");
}

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function link(page, query, text) {
  return element("a", { href: `${root}${page}?${new URLSearchParams(query)}` }, text);
}

function commitLink(hash) {
  const code = element("code", {}, hash.slice(0, 8));
  const url = document.body.dataset.commitUrl;
  return url ? element("a", { href: url + encodeURIComponent(hash.split("-")[0]) }, code) : code;
}

// Reads a list of [index, value] that holds only the changes.
function valueAt(changes, index) {
  return changes?.findLast(([start]) => start <= index)?.[1];
}

const UNITS = new Map([
  ["seconds", [[1, "s"], [1e-3, "ms"], [1e-6, "µs"], [1e-9, "ns"]]],
  ["bytes", [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"], [1, "B"]]],
  ["x", [[1, "×"]]],
  ["relative", [[1, ""]]],
]);

// Returns the size and the name of the unit that suits a value.
function unitFor(value, unit) {
  const scales = UNITS.get(unit) ?? [[1, unit]];
  return scales.find(([scale]) => Math.abs(value) >= scale) ?? scales.at(-1);
}

function formatted(value, unit) {
  if (value === false) return "failed";
  const [scale, name] = unitFor(value, unit);
  const tiny = value !== 0 && Math.abs(value / scale) < 0.01;
  const digits = tiny ? (value / scale).toExponential(2) : Number((value / scale).toPrecision(4));
  return `${digits} ${name}`.trim();
}

function percent(ratio) {
  return `${ratio >= 1 ? "+" : ""}${(100 * (ratio - 1)).toFixed(1)}%`;
}

function day(milliseconds) {
  return new Date(milliseconds).toISOString().slice(0, 10);
}
