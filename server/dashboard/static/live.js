// Fetches the page anew, and swaps the parts marked data-live. Focus and open logs stay.
"use strict";

const PAUSE_MS = 3000;
const pulse = document.getElementById("pulse");
let updated = new Date();

function say(text, trouble) {
  if (pulse.textContent !== text) pulse.textContent = text;
  document.body.classList.toggle("cut-off", trouble);
}

function swap(old, fresh) {
  const focusable = (part) => [...part.querySelectorAll("a, summary")];
  const identity = (element) => element.getAttribute("href") ?? element.parentElement.id;
  const focused = focusable(old).find((element) => element === document.activeElement);
  for (const open of old.querySelectorAll("details[open]")) {
    fresh.querySelector(`#${CSS.escape(open.id)}`)?.setAttribute("open", "");
  }
  old.replaceWith(fresh);
  if (focused) {
    const same = focusable(fresh).filter((element) => identity(element) === identity(focused));
    const heir = same.find((element) => element.textContent === focused.textContent) ?? same[0];
    heir?.focus({ preventScroll: true });
  }
}

async function refresh() {
  const reply = await fetch(location.href, { signal: AbortSignal.timeout(20000) });
  if (reply.status === 401) return location.reload();
  if (!reply.ok) throw new Error(reply.statusText);
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  for (const old of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(old.id);
    if (fresh) swap(old, document.adoptNode(fresh));
  }
  document.dispatchEvent(new Event("swapped"));
  document.title = page.title;
  updated = new Date();
}

async function keepLive() {
  try {
    if (document.hidden || !getSelection().isCollapsed) {
      say("Paused", false); // swapping would undo a selection
    } else {
      await refresh();
      say("Live", false);
    }
  } catch {
    say(`No answer since ${updated.toLocaleTimeString()}`, true);
  }
  setTimeout(keepLive, PAUSE_MS);
}

if (document.querySelector("[data-live]")) {
  say("Live", false);
  setTimeout(keepLive, PAUSE_MS);
}
