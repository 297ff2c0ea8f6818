/* Generated from the stored results by kernelzoo. Do not edit. */
// The filters of the front page and of the list of changes.
"use strict";

// A link that stock asv made, such as index.html#/regressions, means a view of its own page.
if (location.hash && !document.getElementById(location.hash.slice(1))) {
  location.replace(`asv.html${location.hash}`);
}

if (form) {
  startControls(() => {
    const show = form.elements.show?.value;
    const wanted = (item) => (show === "standing" ? "stands" in item.dataset : item.dataset.outcome === show);
    applyFilters((item) => !show || !item.dataset.outcome || wanted(item));
    const elsewhere = document.getElementById("elsewhere");
    if (elsewhere) elsewhere.hidden = !choices.has("q");
  });
}
