// Polls the server's data once a second while the tab can be seen, and hands it to the panels.

import { showApps, showDeaths } from "./apps.js";
import { byId, show } from "./dom.js";
import { counted, learnNames } from "./format.js";
import { forgetRates, showJobs } from "./jobs.js";
import { forgetLatencies, showLoad } from "./load.js";
import { showModels } from "./prompt.js";
import { ApiError, forgetKey, request, storeKey, storedKey } from "./server.js";
import { showTimeline } from "./timeline.js";
import { forgetTurns, nextLookback } from "./turns.js";

const PERIOD_MS = 1000;
const TIMEOUT_MS = 8000;
const KEY_ERRORS = ["invalid_api_key", "admin_key_required"];
const STATES = { live: "Live", unhealthy: "Unhealthy", lost: "Not connected", locked: "Key needed" };

const main = document.querySelector("main");
let timer;
let isFetching = false;
let lastFetched = null;
let run = null;

/** Polling goes on while the key form is open, as the server may stop or restart without keys. */
async function refresh() {
  clearTimeout(timer);
  if (document.hidden || isFetching) return;
  isFetching = true;
  const [key, lookback] = [storedKey(), nextLookback()];
  const data = await fetchData(lookback).catch((error) => showError(error, key));
  isFetching = false;
  const hasNewKey = storedKey() && storedKey() !== key;
  timer = setTimeout(refresh, hasNewKey ? 0 : PERIOD_MS);
  if (data) showAll(data, lookback);
}

async function fetchData({ seconds }) {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  return (await request(`dashboard/data?seconds=${seconds}`, { signal })).json();
}

function showAll(data, lookback) {
  lastFetched = new Date();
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
  showTimeline(data, lookback);
  showLoad(data);
  showApps(data);
  showDeaths(data);
  showJobs(data);
  showModels(data.models);
}

/** The light is green only while `/health` would answer 200. */
function showHealth({ version, deployments, problem, is_healthy: isHealthy }) {
  const replicas = deployments.flatMap((each) => each.replicas);
  const ready = replicas.filter((each) => each.state === "ready").length;
  byId("summary").textContent = problem
    ? version
    : `${version} · ${counted(ready, "replica")} ready`;
  byId("apps").classList.toggle("unknown", Boolean(problem));
  if (problem) {
    const title = `The server is unhealthy: ${problem}.`;
    setState("unhealthy", title, "Replicas are shown as last seen.");
  } else if (!isHealthy) {
    setState("unhealthy", "A deployment has no ready replica.", "Apps, below, shows which.");
  } else {
    setState("live");
  }
}

/** `key` is the key that the failed request was sent with. */
function showError(error, key) {
  if (error instanceof ApiError && KEY_ERRORS.includes(error.code)) {
    if (key === storedKey()) askForKey(error.status);
    return;
  }
  const hasAnswered = error instanceof ApiError && error.hasErrorBody;
  const title = hasAnswered
    ? `The server answered with an error: ${error.message}.`
    : "The server does not answer.";
  const isShown = lastFetched && byId("key-form").hidden;
  const age = isShown ? ` What is shown is from ${lastFetched.toLocaleTimeString()}.` : "";
  const advice = `Check that it is running, and see its log. This page keeps trying.${age}`;
  setState("lost", title, advice);
}

function askForKey(status) {
  const problem = status === 403 ? "That key is not an admin key." : "That key is wrong.";
  const wasOpen = !byId("key-form").hidden;
  if (storedKey() || !wasOpen) byId("key-problem").textContent = storedKey() ? problem : "";
  forgetKey();
  setState("locked");
  main.hidden = byId("nothing").hidden = true;
  byId("summary").textContent = byId("recent-deaths").textContent = "";
  byId("cancel-dialog").close();
  if (!wasOpen) byId("key").focus();
}

function setState(state, title = "", advice = "") {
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
    storeKey(key);
    refresh();
  } else {
    byId("key-problem").textContent = "A key has only ASCII characters, and no spaces.";
  }
});
document.addEventListener("visibilitychange", refresh);
refresh();
