/* Generated from the stored results by kernelzoo. Do not edit. */
// The rule of the site's comparison page: two stored points, judged by their series' noise.
"use strict";

const DEVIATIONS = 3;
const UNJUDGED_CHANGE = 0.05;

function verdict(metric, before, after, ratio) {
  if (before.version !== after.version) return "not comparable";
  if (after.value === false) return "failing";
  if (before.value === false) return "fixed";
  if (before.value === after.value) return "unchanged";
  const size = ratio ? Math.abs(Math.log(ratio)) : Infinity;
  if (after.noise === null) return size >= Math.log1p(Math.max(UNJUDGED_CHANGE, metric.threshold)) ? "moved" : "unchanged";
  if (size < Math.max(Math.log1p(metric.threshold), DEVIATIONS * Math.SQRT2 * after.noise)) return "unchanged";
  return metric.sign * (after.value - before.value) > 0 ? "worse" : "better";
}
