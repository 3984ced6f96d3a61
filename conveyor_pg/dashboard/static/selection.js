// Ticking jobs in a list. The list holds still while any is ticked, so no poll can change the choice.

import { $, refreshAll } from "./live.js";

const boxes = () => [...document.querySelectorAll("#listing tbody [type=checkbox]")];

function show() {
  const ids = boxes().filter((box) => box.checked).map((box) => box.value);
  $("#listing").toggleAttribute("data-keep", ids.length > 0);
  $("#for-all").hidden = ids.length > 0;
  $("#for-ticked").hidden = ids.length === 0;
  $("#ticked-count").textContent = `${ids.length} ticked`;
  const checked = ids.length > 0 && ids.length === boxes().length;
  Object.assign($("#tick-all") ?? {}, { checked, indeterminate: ids.length > 0 && !checked });
  for (const button of document.querySelectorAll("#for-ticked [data-dialog]")) {
    button.dataset.fixed = JSON.stringify({ ...JSON.parse(button.dataset.fixed), ids });
  }
}

function tick(chosen, checked) {
  for (const box of chosen) box.checked = checked;
  show();
}

let lastClicked;

document.addEventListener("click", ({ target, shiftKey }) => {
  if (target.id === "untick") tick(boxes(), false);
  else if (target.id === "tick-all") tick(boxes(), target.checked);
  else if (boxes().includes(target)) {
    const from = shiftKey && lastClicked?.isConnected ? lastClicked : target;
    const [first, last] = [from, target].map((box) => boxes().indexOf(box)).sort((a, b) => a - b);
    tick(boxes().slice(first, last + 1), target.checked);
    lastClicked = target;
  }
  // A change applies to the list that is shown, so the form must not show another filter.
  if (target.dataset.dialog?.endsWith("-jobs")) $("#filter").reset();
});

document.addEventListener("answered", ({ target, detail }) => {
  if (target.fixed.ids && !detail.error) tick(boxes(), false);
});

// Back may bring the page out of the browser's cache, with whatever was typed before leaving it.
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  for (const form of document.querySelectorAll("#filter, #search")) form.reset();
  refreshAll();
});

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.closest("input, textarea, select, dialog")) return;
  event.preventDefault();
  $("#search input")?.select();
});
