// Sends a change to many jobs as a series of short requests, and shows how far it has got.

import { post } from "./dialogs.js";
import { $ } from "./live.js";

const [COUNTING, EACH_REQUEST] = ["5s", "1s"];
const warnOfLeaving = (event) => event.preventDefault();

async function count(form, url, body) {
  const opening = form.opening;
  form.counted = null;
  const reply = await post(url, { ...body, timeout: COUNTING });
  if (form.opening === opening) form.counted = reply.result?.next;
  return reply;
}

// Closing the dialog stops the change, once the request that is under way has been answered.
async function change(form, url, body) {
  const [dialog, opening] = [form.closest("dialog"), form.opening];
  let [next, last] = [form.counted, null];
  form.previewTurn = null;
  for (;;) {
    const reply = await post(url, { ...body, timeout: EACH_REQUEST, next });
    if (reply.error) return last ? { ...reply, error: `${last.message} Then: ${reply.error}` } : reply;
    if (reply.result.is_complete) return reply;
    if (!dialog.open || form.opening !== opening) {
      return { ...reply, warnings: ["It was stopped there. The rest are unchanged.", ...reply.warnings] };
    }
    [next, last] = [reply.result.next, reply];
    form.counted = next; // After an error, the button goes on from here.
    const bar = Object.assign(document.createElement("progress"), { value: reply.result.share_done });
    const words = Object.assign(document.createElement("p"), { textContent: reply.message });
    $(".preview", form).replaceChildren(words, bar);
    $("[data-close]", form).textContent = "Stop";
  }
}

for (const form of document.querySelectorAll("dialog[id$=-jobs] form")) {
  const close = $("[data-close]", form);
  const label = close.textContent;
  form.send = async (url, body) => {
    if (body.dry_run) return count(form, url, body);
    const leaving = new AbortController();
    addEventListener("beforeunload", warnOfLeaving, { signal: leaving.signal });
    const reply = await change(form, url, body);
    leaving.abort();
    close.textContent = label;
    return reply;
  };
}
