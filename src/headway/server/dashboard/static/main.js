// Asks for the server's data once a second while the tab can be seen, and hands it to the panels.

import { showApps } from "./apps.js";
import { showClasses } from "./classes.js";
import { showDeaths } from "./deaths.js";
import { byId, show } from "./dom.js";
import { forgetRates, showJobs } from "./jobs.js";
import { forgetLatencies } from "./latencies.js";
import { learnNames } from "./names.js";
import { offerModels } from "./prompt.js";
import { showQueues } from "./queues.js";
import { Refusal, forgetKey, keepKey, keptKey, request } from "./server.js";
import { showTimeline } from "./timeline.js";
import { forgetTurns, nextReach } from "./turns.js";
import { counted } from "./words.js";

const PERIOD_MS = 1000;
const PATIENCE_MS = 8000;
const KEY_ERRORS = ["invalid_api_key", "admin_key_required"];
const STATES = { live: "Live", unhealthy: "Unhealthy", lost: "Not connected", locked: "Key needed" };

const main = document.querySelector("main");
let timer;
let isAsking = false;
let lastHeard = null;
let run = null;

/** It goes on while a key is wanted too, since the server may stop, or come back without keys. */
async function refresh() {
  clearTimeout(timer);
  if (document.hidden || isAsking) return;
  isAsking = true;
  const [key, reach] = [keptKey(), nextReach()];
  const data = await ask(reach).catch((error) => explain(error, key));
  isAsking = false;
  const hasNewKey = keptKey() && keptKey() !== key;
  timer = setTimeout(refresh, hasNewKey ? 0 : PERIOD_MS);
  if (data) showAll(data, reach);
}

async function ask({ seconds }) {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  return (await request(`dashboard/data?seconds=${seconds}`, { signal })).json();
}

function showAll(data, reach) {
  lastHeard = new Date();
  showHealth(data);
  if (data.run !== run) {
    run = data.run;
    forgetTurns();
    forgetLatencies();
    forgetRates();
  }
  learnNames(data.deployments);
  const isEmpty = data.deployments.length === 0;
  byId("nothing").hidden = !isEmpty || Boolean(data.problem);
  main.hidden = isEmpty && data.jobs.length === 0 && data.deaths.length === 0;
  showTimeline(data, reach);
  showClasses(data);
  showApps(data);
  showDeaths(data);
  showQueues(data.load);
  showJobs(data);
  offerModels(data.models);
}

/** The light is green only while `/health` would answer 200. */
function showHealth({ version, deployments, problem, is_able: isAble }) {
  const replicas = deployments.flatMap((each) => each.replicas);
  const ready = replicas.filter((each) => each.state === "ready").length;
  byId("summary").textContent = problem
    ? version
    : `${version} · ${counted(ready, "replica")} ready`;
  byId("apps").classList.toggle("unknown", Boolean(problem));
  if (problem) {
    enter("unhealthy", `The server is unhealthy: ${problem}.`, "Replicas are shown as last seen.");
  } else if (!isAble) {
    enter("unhealthy", "A deployment has no ready replica.", "Apps, below, shows which.");
  } else {
    enter("live");
  }
}

/** `key` is the one that the request had. */
function explain(error, key) {
  if (error instanceof Refusal && KEY_ERRORS.includes(error.code)) {
    if (key === keptKey()) askForKey(error.status);
    return;
  }
  const hasAnswered = error instanceof Refusal && error.isHeadways;
  const title = hasAnswered
    ? `The server answered with an error: ${error.message}.`
    : "The server does not answer.";
  const isShown = lastHeard && byId("key-form").hidden;
  const age = isShown ? ` What is shown is from ${lastHeard.toLocaleTimeString()}.` : "";
  enter("lost", title, `Check that it is running, and see its log. This page keeps trying.${age}`);
}

function askForKey(status) {
  const problem = status === 403 ? "That key is not an admin key." : "That key is wrong.";
  const wasOpen = !byId("key-form").hidden;
  if (keptKey() || !wasOpen) byId("key-problem").textContent = keptKey() ? problem : "";
  forgetKey();
  enter("locked");
  main.hidden = byId("nothing").hidden = true;
  byId("summary").textContent = byId("recent-deaths").textContent = "";
  byId("cancel-dialog").close();
  if (!wasOpen) byId("key").focus();
}

function enter(state, title = "", advice = "") {
  // A screen reader announces each change to these, even to the same text.
  const texts = { connection: STATES[state], "trouble-title": title, "trouble-advice": advice };
  for (const [id, text] of Object.entries(texts)) show(byId(id), text, () => text);
  byId("connection").dataset.state = state;
  byId("trouble").hidden = !title;
  if (state !== "lost") byId("key-form").hidden = state !== "locked"; // someone may be typing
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
