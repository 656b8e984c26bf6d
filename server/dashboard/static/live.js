// Keeps the parts marked data-live up to date, and says so if it cannot. A part that is costly to
// make gives the seconds between refreshes, as in data-live="60".
// After each refresh, the document gets the event "swapped".
import { patch } from "./patch.js";

const PAUSE_MS = 3000;
const HIDDEN_PAUSE_MS = 15000;
const OVERDUE_MS = 10000; // a request that takes this long counts as an outage, until it is answered
const TIMEOUT_MS = 30000;
const LONGEST_PRESS_MS = 10000;
const CLICK_MS = 400; // the most by which a click follows the lifting of a finger

const pulse = document.getElementById("pulse");
const notice = document.getElementById("outage");
const parts = [...document.querySelectorAll("[data-live]")];
const ownPause = Math.max(0, ...parts.map((part) => 1000 * part.dataset.live));
let updated = new Date();
let stillUntil = 0; // nothing may move under a pointer that is pressed
let wake = () => {};

class Outage extends Error {
  constructor(title, cause) {
    super(cause);
    this.title = title;
  }
}

function showOutage({ title, message }) {
  const isToday = updated.toDateString() === new Date().toDateString();
  const time = isToday ? updated.toLocaleTimeString() : updated.toLocaleString();
  const text = `${message} This page is from ${time}, and will try again.`;
  if (notice.textContent !== text) notice.textContent = text;
  pulse.textContent = "Not live";
  document.title = `${title} · Glideway`;
  document.body.classList.add("cut-off");
}

function showLive() {
  notice.textContent = "";
  pulse.textContent = "Live";
  document.body.classList.remove("cut-off");
}

// Our error pages have a cause, a server that is not active sends text, and a proxy sends its own.
function outageOf(reply, text, page) {
  const own = page.getElementById("cause");
  if (own) return new Outage(page.querySelector("h1").textContent, own.textContent.trim());
  const inactive = text.match(/^Glideway: (.*)/);
  if (inactive) return new Outage("Not active", `The server is not active: ${inactive[1]}`);
  const status = `${reply.status} ${reply.statusText}`.trim();
  return new Outage(`Error ${reply.status}`, `Something else answers for the server, with ${status}.`);
}

async function fetchPage() {
  const silence = new Outage("No answer", "The server does not answer.");
  const overdue = setTimeout(showOutage, OVERDUE_MS, silence);
  let reply, text;
  try {
    const headers = { "X-Refresh": "1" }; // the server then leaves out what is costly, and not live
    reply = await fetch(location.href, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    text = await reply.text();
  } catch {
    throw silence;
  } finally {
    clearTimeout(overdue);
  }
  const page = new DOMParser().parseFromString(text, "text/html");
  if (page.getElementById("sign-in")) location.reload(); // which shows the form, and why
  if (!parts.every((part) => page.getElementById(part.id))) throw outageOf(reply, text, page);
  return page;
}

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function refresh() {
  const page = await fetchPage();
  const fetched = new Date();
  document.title = page.title;
  while (performance.now() < stillUntil) await sleep(100);
  for (const part of parts) patch(part, page.getElementById(part.id));
  updated = fetched;
  showLive();
  document.dispatchEvent(new Event("swapped"));
}

async function keepLive() {
  showLive();
  for (;;) {
    await new Promise((resolve) => {
      wake = resolve;
      setTimeout(resolve, Math.max(ownPause, document.hidden ? HIDDEN_PAUSE_MS : PAUSE_MS));
    });
    try {
      await refresh();
    } catch (error) {
      if (!(error instanceof Outage)) reportError(error);
      showOutage(error instanceof Outage ? error : new Outage("Not live", "The refresh failed."));
    }
  }
}

if (document.querySelector("main [data-live]:not(#notices)")) {
  const holdStill = (ms) => () => (stillUntil = performance.now() + ms);
  addEventListener("pointerdown", holdStill(LONGEST_PRESS_MS));
  for (const end of ["pointerup", "pointercancel"]) addEventListener(end, holdStill(CLICK_MS));
  document.addEventListener("visibilitychange", () => document.hidden || wake());
  document.addEventListener("freeze", () => showOutage(new Outage("Asleep", "The browser put this tab to sleep.")));
  keepLive();
}

// The server never sees the part of a link after "#". A redirect keeps that of the form's address.
const signIn = document.getElementById("sign-in");
if (signIn) signIn.action += location.hash;
