// Keeps a page current.

export const $ = (selector, within = document) => within.querySelector(selector);
const keyOf = (node) => `${node.nodeName} ${node.id || node.dataset?.key || ""}`;
// A refresh skips filters that are being typed, regions that refresh themselves, and a list that
// someone is about to click.
const IN_USE = matchMedia("(hover)").matches ? ":hover, :focus-within" : ":focus-within";
const KEPT = "[data-keep], [data-source]";
const LEFT_ALONE = `${KEPT}, #listing:is(${IN_USE})`;

// Changes only what differs, so that focus, scrolling, selection and open details survive. A keyed
// node is never reused for another key: the button under the pointer keeps its meaning.
function patch(parent, wanted, leftAlone = LEFT_ALONE) {
  const keys = new Set([...wanted.childNodes].map(keyOf));
  for (const old of [...parent.childNodes]) if (!keys.has(keyOf(old))) old.remove();
  let place = parent.firstChild;
  for (const fresh of [...wanted.childNodes]) {
    let old = place;
    const mayPass = (node) => fresh.id || fresh.dataset?.key || (fresh.attributes && !node.attributes);
    while (old && keyOf(old) !== keyOf(fresh)) old = mayPass(old) ? old.nextSibling : null;
    if (!old) {
      parent.insertBefore(fresh, place);
      continue;
    }
    while (place !== old) {
      place = place.nextSibling;
      place.previousSibling.remove();
    }
    place = old.nextSibling;
    if (!old.attributes) {
      if (old.data !== fresh.data) old.data = fresh.data;
    } else if (!old.matches(leftAlone) && !old.isEqualNode(fresh)) {
      for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
        if (name === "open" || old.getAttribute(name) === fresh.getAttribute(name)) continue;
        if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
        else old.removeAttribute(name);
      }
      patch(old, fresh, leftAlone);
    }
  }
  while (place?.nextSibling) place.nextSibling.remove();
  place?.remove();
}

const OLD_MS = 8000;
let updatedAt = Date.now(); // when the figures were asked for, as an answer may be long in coming
let trouble = "";

// Old figures must never look current, whatever the reason for their age.
function showAge() {
  const seconds = Math.round((Date.now() - updatedAt) / 1000);
  const age = seconds < 120 ? `${seconds}s` : `${Math.round(seconds / 60)}m`;
  const isOld = 1000 * seconds > OLD_MS && Boolean($("#live"));
  const isLate = isOld && !isStill($("#main"));
  const why = isLive() ? trouble || (isLate ? "the server is slow to answer." : "") : "updates are off.";
  const notice = why && `This page is as of ${new Date(updatedAt).toLocaleTimeString()}: ${why}`;
  $("#stale").hidden = !why;
  if ($("#stale").textContent !== notice) $("#stale").textContent = notice;
  document.body.classList.toggle("is-stale", Boolean(why));
  if ($("#live")) $("#live").textContent = why || isOld ? `${age} old` : "Live";
}

function showStale(why) {
  trouble = why;
  showAge();
}

// A region whose answer says `data-still` is too costly to poll, and is refreshed only when asked.
const isStill = (region) =>
  [...region.querySelectorAll("[data-still]")].some((mark) => mark.closest("[data-source]") === region);

async function refresh(region, { isAsked = false, from } = {}) {
  if (!isAsked && (isStill(region) || region.asked)) return;
  region.asked = isAsked;
  const isMain = region.id === "main";
  const turn = (region.turn = Symbol());
  const askedAt = Date.now();
  try {
    const source = from || region.dataset.source || location.href;
    const response = await fetch(source, { signal: AbortSignal.timeout(60_000) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (region.turn !== turn) return; // a later request has overtaken this one
    const fresh = page.getElementById(region.id);
    if (!response.ok || response.redirected || !fresh) {
      throw new Error($("#problem", page)?.textContent ?? "reload it, or sign in again.");
    }
    if (isMain && $("#problem")) {
      // An error page lacks the real page's own dialogs. A reload must not close one that is in use.
      if (!$("dialog[open]")) location.reload();
      return;
    }
    patch(region, fresh, isAsked ? KEPT : LEFT_ALONE);
    region.classList.remove("is-stale");
    if (isMain) {
      document.title = page.title;
      updatedAt = askedAt;
      showStale("");
    }
  } catch (error) {
    if (region.turn !== turn) return;
    const why = error.name === "Error" ? error.message : "the server does not answer.";
    if (!isMain) region.classList.add("is-stale");
    else if (!$("#problem")) showStale(why);
  } finally {
    if (region.turn === turn) region.asked = false;
  }
}

const isLive = () => $("#live")?.getAttribute("aria-pressed") !== "false";
const regions = () => [...document.querySelectorAll("[data-source]")];
export const refreshAll = (options) => Promise.all(regions().map((region) => refresh(region, options)));

// The wait is four times as long as the quicker of the last two requests took. So an open page cannot
// overload a busy database, and one that hung for a while is not left unwatched.
async function keepCurrent(region) {
  let tookBefore = 0;
  for (let isDue = !region.firstElementChild; ; isDue = isLive() && !document.hidden) {
    const began = performance.now();
    if (isDue) await refresh(region);
    const took = performance.now() - began;
    const rest = Math.max(1000 * region.dataset.every, 4 * Math.min(took, tookBefore));
    tookBefore = took;
    await new Promise((resolve) => setTimeout(resolve, Math.min(rest, 30_000)));
  }
}

document.addEventListener("click", ({ target }) => {
  if (target.id !== "live") return;
  target.setAttribute("aria-pressed", !isLive());
  if (isLive()) refreshAll();
  showAge();
});

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-refresh]:not([aria-busy])")) return;
  target.setAttribute("aria-busy", "true");
  await refresh(target.closest("[data-source]"), { isAsked: true, from: target.dataset.refresh });
  target.removeAttribute("aria-busy");
});

document.addEventListener("visibilitychange", () => {
  if (!document.hidden && isLive()) refreshAll();
});

regions().forEach(keepCurrent);
setInterval(showAge, 1000);
