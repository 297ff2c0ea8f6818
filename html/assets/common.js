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

function startControls(show) {
  const update = () => {
    keepChoicesInLinks();
    return show();
  };
  for (const field of form.elements) {
    restore(field);
    field.addEventListener(field.type === "search" ? "input" : "change", () => {
      choose(field.name, field.value);
      update();
    });
  }
  form.addEventListener("submit", (event) => event.preventDefault());
  form.hidden = false;
  update();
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
  return words.every((word) => text.toLowerCase().includes(word));
}

function applyFilters(alsoWanted = () => true) {
  const track = form.elements.track.value;
  for (const section of document.querySelectorAll("[data-track]")) {
    section.hidden = track !== "" && section.dataset.track !== track;
  }
  for (const item of document.querySelectorAll("[data-filtered]")) {
    const cells = item.cells ? [...item.cells] : [item];
    const text = [item.dataset.case ?? "", ...cells.map((cell) => cell.textContent)].join(" ");
    item.hidden = !(passesFilter(text) && alsoWanted(item));
  }
}

const loading = new Map();

function load(key) {
  if (!loading.has(key)) {
    const entry = {};
    entry.promise = new Promise((resolve, reject) => {
      entry.resolve = resolve;
      const onerror = () => reject(new Error(`data/${key}.js is missing. Publish again, and reload.`));
      document.head.append(element("script", { src: `${root}data/${key}.js`, onerror }));
    });
    loading.set(key, entry);
  }
  return loading.get(key).promise;
}

// Each file under data/ calls this.
function kernelzooData(key, data) {
  loading.get(key).resolve(data);
}

addEventListener("unhandledrejection", (event) => {
  form.after(element("p", { className: "doubt" }, event.reason.message));
});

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
  return url ? element("a", { href: url + encodeURIComponent(hash) }, code) : code;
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
