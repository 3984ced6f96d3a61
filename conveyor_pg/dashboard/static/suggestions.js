// Fills the dialogs' lists of queues, and suggests the job names of the chosen queue. They are
// fetched when someone needs them, since there may be thousands.

import { $ } from "./live.js";

let latest;

export function addQueues(queues) {
  for (const select of document.querySelectorAll("dialog select[name=queue_name]")) {
    const known = new Set([...select.options].map((option) => option.value));
    select.append(...queues.filter((name) => !known.has(name)).map((name) => new Option(name, name)));
  }
}

async function suggest(form, text) {
  const turn = (latest = Symbol());
  const queue_name = form.fixed?.queue_name ?? form.elements.queue_name?.value ?? "";
  try {
    const response = await fetch(`./api/suggestions?${new URLSearchParams({ queue_name, text })}`);
    const { queues, job_names } = await response.json();
    addQueues(queues);
    if (turn === latest) $("#job-names").replaceChildren(...job_names.map((name) => new Option("", name)));
  } catch {
    // A name can still be typed, and the page itself says when the server does not answer.
  }
}

const isName = (field) => field.getAttribute("list") === "job-names";

document.addEventListener("focusin", ({ target, relatedTarget }) => {
  const isOpening = target.closest("dialog") && relatedTarget?.form !== target.form;
  if (isName(target)) {
    $("#job-names").replaceChildren();
    suggest(target.form, target.value);
  } else if (isOpening && target.form && $("select[name=queue_name]", target.form)) {
    suggest(target.form, "");
  }
});

document.addEventListener("input", ({ target }) => {
  if (!isName(target)) return;
  clearTimeout(target.suggestTimer);
  target.suggestTimer = setTimeout(() => suggest(target.form, target.value), 200);
});
