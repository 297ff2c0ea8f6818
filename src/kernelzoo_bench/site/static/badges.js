// Markdown to copy. Without a configured address, it takes the one that this page was served from.
"use strict";

for (const badge of document.querySelectorAll(".badge")) {
  const [code, button] = ["code", "button"].map((tag) => badge.querySelector(tag));
  const here = new URL(".", location).href;
  if (here.startsWith("http")) code.textContent = code.textContent.replaceAll("](./", () => `](${here}`);
  button.hidden = false;
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(code);
    const copied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
    button.textContent = copied ? "Copied" : "Selected";
  });
}
