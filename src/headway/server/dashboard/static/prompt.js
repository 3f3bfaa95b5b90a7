// The box that sends a prompt, as any client would, and shows the reply as it streams.

import { byId, setOptions } from "./dom.js";
import { counted, duration, number } from "./format.js";
import { ApiError, causeOf, events, request } from "./server.js";

const MAX_TOKENS = 256;

const form = byId("prompt-form");
let models = [];
let running = null;

export function showModels(served) {
  // An upstream engine's models have no kind.
  models = served.filter(({ kind }) => kind === "language model" || kind === null);
  setOptions(byId("model"), models.map(({ id }) => [id, id]));
  form.hidden = !models.length;
  byId("no-model").hidden = !form.hidden;
}

async function send() {
  for (const id of ["thought", "answer", "reply-problem"]) byId(id).textContent = "";
  byId("reply-note").textContent = "Waiting for the first token";
  setRunning(new AbortController());
  try {
    const started = performance.now();
    byId("reply-note").textContent = await showReply(await open(running.signal), started);
  } catch (error) {
    byId("reply-note").textContent = running.signal.aborted ? "Stopped" : "";
    const cause = causeOf(error);
    if (!running.signal.aborted) byId("reply-problem").textContent = `The request failed: ${cause}`;
  }
  setRunning(null);
}

function setRunning(controller) {
  running = controller;
  byId("send").ariaDisabled = Boolean(running); // `disabled` would take the focus from it
  byId("stop").hidden = !running;
}

async function open(signal) {
  const model = models.find(({ id }) => id === byId("model").value);
  const prompt = byId("prompt").value;
  const priority = form.elements.priority.value;
  const headers = { "Content-Type": "application/json", "X-Priority": priority };
  const options = { method: "POST", headers, signal };
  const settings = {
    model: model.id,
    max_tokens: Math.min(MAX_TOKENS, Math.ceil((model.max_model_len ?? Infinity) / 2)),
    stream: true,
    stream_options: { include_usage: true },
  };
  const post = (path, fields) =>
    request(path, { ...options, body: JSON.stringify({ ...settings, ...fields }) });
  try {
    return await post("v1/chat/completions", { messages: [{ role: "user", content: prompt }] });
  } catch (error) {
    if (!(error instanceof ApiError && error.message.includes("no chat template"))) throw error;
    return post("v1/completions", { prompt }); // a base model continues the text
  }
}

/** Returns a line about the reply's speed. */
async function showReply(response, started) {
  const box = byId("reply");
  let [first, tokens, ending] = [null, 0, null];
  for await (const { choices, usage } of events(response)) {
    const [choice] = choices;
    const thought = choice?.delta?.reasoning_content ?? choice?.delta?.reasoning ?? "";
    const text = choice?.delta?.content ?? choice?.text ?? "";
    tokens = usage?.completion_tokens ?? tokens;
    ending = choice?.finish_reason ?? ending;
    if (!thought && !text) continue;
    if (first === null) {
      first = performance.now();
      byId("reply-note").textContent = `First token after ${duration((first - started) / 1000)}`;
    }
    const follows = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
    if (thought) byId("thought").append(thought);
    if (text) byId("answer").append(text);
    if (follows) box.scrollTop = box.scrollHeight;
  }
  if (first === null) return "The reply was empty";
  const seconds = (performance.now() - first) / 1000;
  const limit = response.headers.get("X-Best-Priority");
  const facts = [
    byId("reply-note").textContent,
    tokens > 0 && counted(tokens, "token") + (ending === "length" ? ", the limit here" : ""),
    tokens > 1 && seconds > 0 && `${number((tokens - 1) / seconds)} tokens/s`,
    limit !== null && `this key's best priority is ${limit}`,
  ];
  return facts.filter(Boolean).join(" · ");
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running) send();
});
byId("send").addEventListener("click", (event) => {
  if (event.detail > 1) event.preventDefault(); // a short reply may have ended between the clicks
});
byId("stop").addEventListener("click", () => running.abort());
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
