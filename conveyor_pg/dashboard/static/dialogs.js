// Sends dialogs to the API. A dialog shows what the server says it would do, and then what it did.

import { $, refreshAll } from "./live.js";
import { addQueues } from "./suggestions.js";

const UNKNOWN =
  "No whole answer came, so it is not known whether this happened. Look before you try again.";

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

const paragraphs = ({ message, warnings = [] }) => [
  element("p", "", message),
  ...warnings.map((warning) => element("p", "warning", warning)),
];

// Resolves to the server's reply, or to an `error`. It never throws.
export async function post(url, body) {
  try {
    const headers = { "Content-Type": "application/json" };
    const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(body) });
    const isOurs = response.headers.get("Content-Type") === "application/json";
    if (response.redirected || (!isOurs && response.status < 500)) {
      return { error: "The server refused this. Reload the page, or sign in again." };
    }
    const reply = await response.json();
    if ("message" in reply || "error" in reply) return reply;
  } catch {
    // The connection was cut, or a proxy gave up. The server may have acted all the same.
  }
  return { error: UNKNOWN, unknown: true };
}

// Plain success goes away by itself. A warning or a refusal stays until it is dismissed.
function toast(reply) {
  const note = element("div", reply.error ? "toast refused" : "toast");
  const dismiss = element("button", "quiet", "×");
  dismiss.ariaLabel = "Dismiss";
  dismiss.onclick = () => note.remove();
  note.append(...paragraphs({ ...reply, message: reply.error ?? reply.message }), dismiss);
  $("#toasts").append(note);
  if (!reply.error && !reply.warnings?.length) {
    setTimeout(() => note.remove(), 6000 + 50 * reply.message.length);
  }
}

// A blank field is left out. A box that was filled in for the user and then emptied is sent as null.
function bodyOf(form) {
  const typed = [...new FormData(form)]
    .filter(([name, value]) => value !== "" || ((form.filled[name] ?? "") !== "" && !form.elements[name].options))
    .map(([name, value]) => [name, value || null]);
  return { ...Object.fromEntries(typed), ...form.fixed };
}

async function preview(form) {
  const turn = (form.previewTurn = Symbol());
  const shown = $(".preview", form);
  const invalid = $(":invalid", form);
  if (invalid?.validity.patternMismatch) return shown.replaceChildren(element("p", "bad", invalid.title));
  if (invalid) return shown.replaceChildren();
  const reply = await (form.send ?? post)(form.dataset.api, { ...bodyOf(form), dry_run: true });
  if (form.previewTurn !== turn) return;
  const problem = reply.unknown ? "The server does not say what this would do." : reply.error;
  shown.replaceChildren(...(problem ? [element("p", "bad", problem)] : paragraphs(reply)));
  if (/set-(limit|breaker)$/.test(form.dataset.api)) showStanding(form, reply.result ?? {});
}

// A blank field keeps the setting that stands, so it shows that setting.
function showStanding(form, settings) {
  for (const input of form.querySelectorAll("input")) {
    input.hint ??= input.placeholder;
    input.placeholder = (input.name in form.filled ? null : settings[input.name]) ?? input.hint;
  }
}

// The old words go at once, so that they are never read as being about the new fields.
function previewSoon(form, delay) {
  form.previewTurn = null;
  $(".preview", form).replaceChildren(element("p", "muted", "Checking what this would do…"));
  $(".problem", form).textContent = "";
  clearTimeout(form.previewTimer);
  form.previewTimer = setTimeout(() => preview(form), delay);
}

function openDialog(button) {
  const dialog = document.getElementById(button.dataset.dialog);
  const form = $("form", dialog);
  form.reset();
  form.removeAttribute("aria-busy");
  form.opening = Symbol();
  form.fixed = JSON.parse(button.dataset.fixed);
  form.filled = JSON.parse(button.dataset.fill);
  if (form.filled.queue_name) addQueues([form.filled.queue_name]);
  for (const [name, value] of Object.entries(form.filled)) form.elements[name].value = value ?? "";
  $("[data-about]", form).textContent = button.dataset.about;
  previewSoon(form, 0);
  dialog.showModal();
}

// The dialog may be closed, or opened again for something else, before the answer comes.
async function submit(form) {
  const [dialog, opening, title] = [form.closest("dialog"), form.opening, $("h2", form).textContent];
  form.setAttribute("aria-busy", "true");
  const reply = await (form.send ?? post)(form.dataset.api, bodyOf(form));
  const isShowing = dialog.open && form.opening === opening;
  if (isShowing) form.removeAttribute("aria-busy");
  if (!reply.error) {
    if (isShowing) dialog.close();
    toast(reply);
  } else if (isShowing) {
    clearTimeout(form.previewTimer);
    form.previewTurn = null;
    $(".preview", form).replaceChildren();
    $(".problem", form).textContent = reply.error;
  } else {
    toast({ error: `${title.trim()}: ${reply.error}` });
  }
  form.dispatchEvent(new CustomEvent("answered", { bubbles: true, detail: reply }));
  await refreshAll({ isAsked: true });
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (button?.dataset.dialog) openDialog(button);
  if (button?.matches("[data-close]")) button.closest("dialog").close();
});

document.addEventListener("input", ({ target }) => {
  if (target.form?.dataset.api) previewSoon(target.form, 300);
});

document.addEventListener("submit", (event) => {
  if (!event.target.dataset.api) return;
  event.preventDefault();
  if (!event.target.matches("[aria-busy]")) submit(event.target);
});
