// Asks for the server's data once a second while the tab can be seen, and hands it to the panels.

import { showApps } from "./apps.js";
import { showClasses } from "./classes.js";
import { byId } from "./dom.js";
import { showJobs } from "./jobs.js";
import { forgetLatencies } from "./latencies.js";
import { learnNames } from "./names.js";
import { offerModels } from "./prompt.js";
import { showQueues } from "./queues.js";
import { Refusal, forgetKey, hasKey, keepKey, request } from "./server.js";
import { showTimeline } from "./timeline.js";
import { forgetTurns, secondsMissing } from "./turns.js";
import { counted } from "./words.js";

const PERIOD_MS = 1000;
const PATIENCE_MS = 8000;
const STATES = { live: "Live", lost: "Not connected", locked: "Key needed" };

const main = document.querySelector("main");
let timer;
let isAsking = false;
let lastHeard = null;
let run = null;

async function refresh() {
  clearTimeout(timer);
  if (document.hidden || isAsking) return;
  isAsking = true;
  const data = await ask().catch(explain);
  isAsking = false;
  if (data || byId("key-form").hidden) timer = setTimeout(refresh, PERIOD_MS);
  if (data) showAll(data);
}

async function ask() {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  return (await request(`dashboard/data?seconds=${secondsMissing()}`, { signal })).json();
}

function showAll(data) {
  lastHeard = new Date();
  enter("live");
  if (data.run !== run) {
    run = data.run;
    forgetTurns();
    forgetLatencies();
  }
  learnNames(data.deployments);
  const isEmpty = data.deployments.length === 0;
  byId("nothing").hidden = !isEmpty;
  main.hidden = isEmpty && data.jobs.length === 0;
  const replicas = data.deployments.flatMap((each) => each.replicas);
  const ready = replicas.filter((each) => each.state === "ready").length;
  byId("summary").textContent = `${data.version} · ${counted(ready, "replica")} ready`;
  showTimeline(data);
  showClasses(data);
  showApps(data);
  showQueues(data.load);
  showJobs(data);
  offerModels(data.models);
}

function explain(error) {
  if (error instanceof Refusal && [401, 403].includes(error.status)) {
    askForKey(error.status);
    return;
  }
  enter("lost");
  const hasAnswered = error instanceof Refusal && error.isHeadways;
  byId("trouble-title").textContent = hasAnswered
    ? `The server answered with an error: ${error.message}.`
    : "The server does not answer.";
  const age = lastHeard ? ` What is shown is from ${lastHeard.toLocaleTimeString()}.` : "";
  byId("trouble-advice").textContent =
    `Check that it is running, and see its log. This page keeps trying.${age}`;
}

function askForKey(status) {
  const problem = status === 403 ? "That key is not an admin key." : "That key is wrong.";
  byId("key-problem").textContent = hasKey() ? problem : "";
  forgetKey();
  enter("locked");
  main.hidden = byId("nothing").hidden = true;
  byId("summary").textContent = "";
  byId("key").focus();
}

function enter(state) {
  const light = byId("connection");
  if (light.dataset.state !== state) light.textContent = STATES[state];
  light.dataset.state = state;
  byId("trouble").hidden = state !== "lost";
  byId("key-form").hidden = state !== "locked";
  document.body.classList.toggle("stale", state === "lost");
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (/^[!-~]+$/.test(key)) {
    keepKey(key);
    refresh();
  } else {
    byId("key-problem").textContent = "A key has only ASCII characters, and no spaces.";
  }
});
document.addEventListener("visibilitychange", refresh);
refresh();
