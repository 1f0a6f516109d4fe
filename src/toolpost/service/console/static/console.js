// The pages work without this script. It adds keys, drafts and live news. News can disable a
// button that decides something, and never moves or relabels one. Only a chat grows new ones.
"use strict";

const POLL_MS = 2000;
const WRITING_POLL_MS = 250; // while the assistant writes a reply
const SILENCE_MS = 6000; // a request that takes longer counts as a lost connection
const TYPING_MS = 1500; // after a letter that is no shortcut, someone is taken to be typing
const ARMING_MS = 500; // the second half of a double tap must not land on the next page

const { root, person, poll } = document.body.dataset;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const isField = (element) => element.matches("input:not([type=radio], [type=checkbox]), textarea, select");
const byId = (id) => document.getElementById(id);

// Deciding

const locks = new Set(); // every reason why nothing can be decided just now

function lock(reason, isLocked = true) {
  if (isLocked) locks.add(reason);
  else locks.delete(reason);
  for (const button of all("button")) {
    if (button.form?.hasAttribute("data-decides")) button.ariaDisabled = locks.size > 0;
  }
}

let arming;
function arm() {
  lock("arming");
  clearTimeout(arming);
  arming = setTimeout(() => lock("arming", false), ARMING_MS);
}

document.addEventListener("submit", (event) => {
  if (!event.target.hasAttribute("data-decides")) return;
  if (locks.size) return event.preventDefault();
  lock("sent");
  setTimeout(() => lock("sent", false), SILENCE_MS);
});

// News

const served = new Map(all("[data-live]").map((part) => [part.id, part.innerHTML]));
const chat = document.querySelector("[data-follow]");

function merge(fresh) {
  document.title = fresh.title;
  const changed = all("[data-live]").filter((part) => redraw(part, fresh.getElementById(part.id)));
  const added = all("#turns > *", fresh).filter((turn) => !byId(turn.id));
  for (const turn of added) served.set(turn.id, turn.innerHTML);
  byId("turns")?.append(...added);
  const moved = [...changed, ...added].filter((part) => "moves" in part.dataset);
  if (moved.length) arm();
  if (moved.length && chat && isFollowing) chat.scrollTop = chat.scrollHeight;
  pointTo(moved.find((part) => chat?.contains(part) && !isEndInSight(part)));
  mergeRows(fresh);
  const pane = document.querySelector("[data-stamp]");
  if (pane && pane.dataset.stamp !== fresh.querySelector("[data-stamp]")?.dataset.stamp) {
    pane.classList.add("stale");
    lock("stale");
  }
}

// What the reader has opened stays open, and a field that they are typing in is left alone.
function redraw(part, fresh) {
  if (!fresh || fresh.innerHTML === served.get(part.id)) return false;
  if (part.contains(document.activeElement) && isField(document.activeElement)) return false;
  const opened = all("details", part).map((each) => each.open);
  served.set(part.id, fresh.innerHTML);
  part.innerHTML = fresh.innerHTML;
  all("details", part).forEach((each, place) => (each.open ||= opened[place]));
  return true;
}

// A row that has left its queue keeps its place, and new rows join at the end.
function mergeRows(fresh) {
  const rows = document.querySelector("#rows[data-grows]");
  if (!rows || !fresh.getElementById("rows")) return;
  const freshRows = all("#rows > li", fresh);
  const last = freshRows.map((row) => byId(row.id)).findLast(Boolean);
  const hasMore = fresh.querySelector(".pager [rel=next]");
  for (const row of rows.children) {
    const isPastPage = hasMore && last && last.compareDocumentPosition(row) & Node.DOCUMENT_POSITION_FOLLOWING;
    const isGone = !fresh.getElementById(row.id) && !isPastPage;
    row.classList.toggle("gone", isGone);
    if (isGone) row.querySelector(".mark").textContent = rows.dataset.gone;
  }
  rows.append(...freshRows.filter((row) => !byId(row.id)));
}

async function fetchPage(address, options) {
  const headers = { "x-toolpost-poll": "1" };
  const response = await fetch(address, { headers, signal: AbortSignal.timeout(SILENCE_MS), ...options });
  if (response.status >= 500) throw new Error(response.statusText);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

async function look() {
  try {
    const fresh = await fetchPage(poll);
    const isStranger = fresh.body.dataset.person !== person;
    byId("offline").hidden = true;
    byId("stranger").hidden = !isStranger;
    lock("stranger", isStranger);
    if (!isStranger) merge(fresh);
  } catch {
    byId("offline").hidden = false;
  }
}

async function keepLooking() {
  for (let lastLook = Date.now(); ; ) {
    await new Promise((resolve) => setTimeout(resolve, WRITING_POLL_MS));
    const pause = document.hidden ? 10 * POLL_MS : document.querySelector("[data-writing]") ? 0 : POLL_MS;
    if (Date.now() - lastLook < pause) continue;
    await look();
    lastLook = Date.now();
  }
}

// Chat

function isEndInSight(part) {
  const [{ bottom: end }, { top, bottom }] = [part, chat].map((each) => each.getBoundingClientRect());
  return top + 20 < end && end <= bottom + 1;
}

// Only scrolling changes these, and not a notice that makes the pane shorter.
let isFollowing = true;
let unseen;

chat?.addEventListener("scroll", () => {
  isFollowing = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 40;
  if (unseen && isEndInSight(unseen)) byId("cue").hidden = true;
});

function pointTo(turn) {
  if (!turn) return;
  unseen = turn;
  const cue = Object.assign(byId("cue"), { hidden: false });
  cue.onclick = () => {
    turn.scrollIntoView({ block: "end" });
    cue.hidden = true;
  };
}

// A message leaves its box only once the server has accepted it. Sent twice, it is one turn.
async function send(form) {
  const { message, key } = form.elements;
  const text = message.value;
  const body = new URLSearchParams(new FormData(form));
  const fresh = await fetchPage(form.action, { method: "POST", body }).catch(() => null);
  const answer = fresh?.body.dataset.person === person && fresh.getElementById("unsent");
  const isAccepted = Boolean(answer?.hidden);
  byId("unsent").textContent = answer ? answer.textContent : byId("unsent").dataset.failed;
  byId("unsent").hidden = isAccepted;
  if (!isAccepted) return;
  key.value = fresh.querySelector(".composer [name=key]").value;
  if (message.value.startsWith(text)) message.value = message.value.slice(text.length);
  message.dispatchEvent(new Event("input"));
  isFollowing = true;
  chat.scrollTop = chat.scrollHeight;
  merge(fresh);
}

document.querySelector(".composer")?.addEventListener("submit", (event) => {
  event.preventDefault();
  send(event.target);
});

// Deciding several

function countSelected() {
  const count = document.querySelector("[data-count]");
  if (count) count.value = all("[name=calls]:checked").length;
}

document.addEventListener("change", countSelected);
document.querySelector("[data-selects-all]")?.addEventListener("click", (event) => {
  event.preventDefault(); // a new page could have calls that were not on this one
  for (const box of all("[name=calls]:enabled:not(:checked)")) box.click();
});

// Drafts and scroll positions last as long as the tab.

function keepDrafts() {
  const decided = document.querySelector("[data-ends-drafts]")?.dataset.endsDrafts;
  for (const key of decided ? Object.keys(sessionStorage) : []) {
    if (key.startsWith(`typed ${person} ${decided} `)) sessionStorage.removeItem(key);
  }
  for (const field of all("[data-draft]")) {
    const key = `typed ${person} ${field.dataset.draft}`;
    const [kept, property] = [sessionStorage.getItem(key), field.type === "checkbox" ? "checked" : "value"];
    if (kept !== null && !field.disabled) field[property] = JSON.parse(kept);
    field.addEventListener("input", () => sessionStorage.setItem(key, JSON.stringify(field[property])));
    if (!("once" in field.dataset)) continue; // its form is used again, for other calls
    addEventListener("submit", (event) => {
      if (event.target === field.form && !event.defaultPrevented) sessionStorage.removeItem(key);
    });
  }
}

function keepScroll() {
  if (chat) chat.scrollTop = chat.scrollHeight;
  const list = document.querySelector("[data-keep-scroll]");
  if (!list) return;
  const key = `scroll ${list.dataset.keepScroll}`;
  list.scrollTop = Number(sessionStorage.getItem(key));
  list.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
  list.addEventListener("scroll", () => sessionStorage.setItem(key, list.scrollTop));
}

// Keys only move the focus or open a page. Enter is what decides.

function step(by) {
  const links = all("#rows a");
  const place = links.findIndex((link) => link.hasAttribute("aria-current"));
  const link = links[place + by] ?? (by > 0 && byId("onward"));
  if (link) link.click();
}

// Typing that has missed its field must never become a command. A word that begins with a shortcut
// can open a page, so the time of the last stray letter is kept across pages.
function isStrayTyping(key) {
  const wasTyping = Date.now() - Number(sessionStorage.getItem("typed")) < TYPING_MS;
  const isShortcut = "jk".includes(key) || all("[data-key]").some((each) => each.dataset.key === key);
  const isStray = key.length === 1 && (wasTyping || !isShortcut);
  if (isStray) sessionStorage.setItem("typed", Date.now());
  return isStray || (wasTyping && key === "enter");
}

document.addEventListener("keydown", (event) => {
  const isTyping = isField(event.target);
  if (event.key === "Enter" && event.repeat) event.preventDefault();
  if (event.key === "Escape" && !event.isComposing) event.target.blur();
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing && "sends" in event.target.dataset) {
    event.preventDefault();
    event.target.form.requestSubmit();
  }
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  const decides = event.target.form?.hasAttribute("data-decides") && event.target.matches("button");
  if (isStrayTyping(key)) {
    if (decides) event.preventDefault();
    if (decides) event.target.blur();
    return;
  }
  const target = all("[data-key]").find((element) => element.dataset.key === key);
  if (key === "j") step(1);
  else if (key === "k") step(-1);
  else if (target?.matches("a")) target.click();
  else if (target) target.focus();
  else return;
  event.preventDefault();
});

const zone = encodeURIComponent(Intl.DateTimeFormat().resolvedOptions().timeZone);
document.cookie = `toolpost_zone=${zone}; path=${root}; max-age=31536000; samesite=lax`;

addEventListener("pageshow", (event) => event.persisted && location.reload());
document.addEventListener("visibilitychange", () => poll && !document.hidden && look());
history.replaceState(null, "", location.href); // so that Back and Reload never send a form again
arm();
keepDrafts();
countSelected();
keepScroll();
if (poll) keepLooking();
