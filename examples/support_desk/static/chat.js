// A chat window with no framework. It speaks the AI SDK's protocol, as `useChat` does in React.
// The server keeps the history, so a request holds only what is new.
const API = "/assistant/ai-sdk";
const CONVERSATION = "help"; // a name among this customer's own
const POLL_MS = 1000;
const STATES = {
  "output-available": "done",
  "output-denied": "declined",
};
const ENDINGS = {
  failed: "Sorry, this could not be answered. Please ask again.",
  stopped: "Sorry, this was stopped before it was finished.",
  cancelled: "This was cancelled.",
};

const [chat, form, problem, offline, cue] = ["chat", "ask", "problem", "offline", "cue"].map((id) =>
  document.getElementById(id),
);
const draft = `draft ${chat.dataset.person}`;
const drawn = new Map(); // each message's element and JSON, by its id
let unsent; // a message that was not accepted keeps its id, so that trying again makes one turn
let changes = 0; // a look that began before a message was sent is out of date

function add(parent, tag, className, text = "") {
  const node = Object.assign(document.createElement(tag), { className, textContent: text });
  return parent.appendChild(node);
}

async function request(url, options) {
  const headers = { "content-type": "application/json", "x-shown-to": chat.dataset.person };
  const response = await fetch(url, { headers, ...options });
  if (response.status === 401) location.reload();
  if (!response.ok) throw Object.assign(new Error(), { status: response.status });
  return response;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

// Words are shown as they arrive, and then the stored conversation takes their place.
async function send(message, onAccepted) {
  if (chat.ariaBusy) {
    problem.textContent = "Not sent: the assistant was still answering. Send it again in a moment.";
    return;
  }
  chat.ariaBusy = "true";
  problem.textContent = "";
  changes++;
  let live;
  try {
    const body = JSON.stringify({ id: CONVERSATION, messages: [message] });
    const response = await request(API, { method: "POST", body });
    onAccepted?.();
    live = add(chat, "div", "live");
    if (message.role === "user") add(live, "p", "user", message.parts[0].text);
    const reply = add(live, "p", "assistant");
    live.scrollIntoView({ block: "end" });
    for await (const chunk of chunksOf(response)) {
      if (chunk.type !== "text-delta") continue;
      const wasInSight = live.getBoundingClientRect().bottom <= innerHeight;
      reply.textContent += chunk.delta;
      if (wasInSight) live.scrollIntoView({ block: "end" });
    }
  } catch (error) {
    const why = error.status === 409 ? "the assistant was still answering" : "something went wrong";
    if (!live) problem.textContent = `Not sent: ${why}. Send it again in a moment.`;
  }
  chat.ariaBusy = null;
  await refresh();
}

// The text leaves its box only once the server has accepted it.
function say(text, isTyped) {
  if (!text.trim()) return;
  if (unsent?.parts[0].text !== text) {
    unsent = { id: crypto.randomUUID(), role: "user", parts: [{ type: "text", text }] };
  }
  return send(unsent, () => {
    unsent = undefined;
    if (isTyped && form.text.value.startsWith(text)) form.text.value = form.text.value.slice(text.length);
    sessionStorage.setItem(draft, form.text.value);
  });
}

function showQuestion(box, message, part) {
  const card = add(box, "div", "assistant");
  add(card, "p", "", part.approval.requestReason);
  for (const [label, approved] of [["Confirm", true], ["Cancel", false]]) {
    const answer = { ...part, state: "approval-responded", approval: { id: part.approval.id, approved } };
    add(card, "button", approved ? "" : "plain", label).onclick = (event) =>
      event.detail < 2 && send({ ...message, parts: [answer] });
  }
}

function draw(box, message) {
  box.replaceChildren();
  for (const part of message.parts) {
    if (part.type === "text") {
      add(box, "p", part.providerMetadata?.toolpost ? "notice" : message.role, part.text);
    } else if (part.state === "approval-requested") {
      showQuestion(box, message, part);
    } else if (part.toolCallId) {
      const name = part.type.replace("tool-", "").replaceAll("_", " ");
      const state = String(part.output).startsWith("Repeat:") ? "was already done" : STATES[part.state];
      add(box, "p", "tool", `${name}: ${part.errorText ?? state ?? "waiting"}`);
    }
  }
  const ending = message.role === "assistant" && ENDINGS[message.metadata?.status];
  if (ending) add(box, "p", "notice", ending);
}

// An outcome belongs to the turn that asked for it, which may be far up the page by now.
function pointTo(box) {
  const { bottom } = box.getBoundingClientRect();
  if (bottom > 40 && bottom <= form.getBoundingClientRect().top) return;
  cue.hidden = false;
  cue.onclick = () => {
    box.scrollIntoView({ block: "end" });
    cue.hidden = true;
  };
}

function showAll(messages) {
  for (const live of chat.querySelectorAll(".live")) live.remove();
  const changed = [];
  for (const message of messages) {
    const json = JSON.stringify(message);
    if (drawn.get(message.id)?.json === json) continue;
    const box = drawn.get(message.id)?.box ?? add(chat, "div", "");
    drawn.set(message.id, { box, json });
    draw(box, message);
    changed.push(box);
  }
  if (changed.includes(chat.lastChild)) chat.lastChild.scrollIntoView({ block: "end" });
  if (changed.length && changed.length < messages.length) pointTo(changed[0]);
}

// Staff decide in their own time, and another tab may speak, so the page keeps looking.
async function refresh() {
  const before = changes;
  try {
    const signal = AbortSignal.timeout(10 * POLL_MS);
    const { messages } = await (await request(`${API}/${CONVERSATION}/messages`, { signal })).json();
    offline.hidden = true;
    if (!chat.ariaBusy && changes === before) showAll(messages);
  } catch {
    offline.hidden = false;
  }
}

form.onsubmit = (event) => {
  event.preventDefault();
  say(form.text.value, true);
};
form.text.value = sessionStorage.getItem(draft) ?? "";
form.text.oninput = () => sessionStorage.setItem(draft, form.text.value);
for (const button of document.querySelectorAll("#examples button")) {
  button.onclick = (event) => event.detail < 2 && say(button.textContent); // not a double click's second
}
for (;;) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
