// For each class of priority: how many requests wait and run, and how long they take.

import { byId, element, offer, shape, show } from "./dom.js";
import { RECENT_SECONDS, countsOf, period, quantile, remember } from "./latencies.js";
import { deploymentName } from "./names.js";
import { CLASSES, duration, number } from "./words.js";

const MEASURES = {
  queue_wait: "Time in queue",
  first_token: "First token",
  between_tokens: "Between tokens",
  duration: "Whole request",
};
const QUANTILES = { median: 0.5, p95: 0.95 };

let readings = [];

export function showClasses({ deployments, load }) {
  const tags = [...new Set(deployments.map((each) => each.tag))];
  offer(byId("scope"), [["", "All deployments"], ...tags.map((tag) => [tag, deploymentName(tag)])]);
  readings = remember(load);
  draw();
}

function draw() {
  const scope = byId("scope").value;
  const covered = period() ? `over the last ${duration(period())}` : "since the server started";
  byId("period").textContent = `Latencies ${covered}`;
  const states = CLASSES.map((priority) =>
    stateOf(priority, (row) => row.priority === priority && (!scope || `${row.tag}` === scope)),
  );
  show(byId("classes"), states, () => states.map(classView));
}

function stateOf(priority, isWanted) {
  const latest = readings.at(-1);
  const total = (reading, what) =>
    reading.queues.filter(isWanted).reduce((n, row) => n + row[what], 0);
  const times = Object.keys(MEASURES).map((measure) => {
    const counts = countsOf((row) => row.measure === measure && isWanted(row));
    return Object.values(QUANTILES).map((part) =>
      written(quantile(part, counts, latest.bounds), latest),
    );
  });
  const depths = readings.map((each) => [Math.round(each.at - latest.at), total(each, "waiting")]);
  return {
    priority,
    waiting: total(latest, "waiting"),
    running: total(latest, "running"),
    depths,
    times,
  };
}

/** The first and last buckets have only one end. */
function written(seconds, { bounds }) {
  if (seconds === null) return null;
  if (seconds <= bounds[0]) return `< ${duration(bounds[0])}`;
  return seconds === Infinity ? `> ${duration(bounds.at(-1))}` : duration(seconds);
}

function classView({ priority, waiting, running, depths, times }) {
  const figure = (count, word) =>
    element("p", {}, element("b", {}, number(count)), element("small", {}, word));
  const cell = (text) => element("td", text ? {} : { class: "none" }, text ?? "–");
  const titles = Object.keys(QUANTILES).map((title) => element("th", {}, title));
  const rows = Object.values(MEASURES).map((title, n) =>
    element("tr", {}, element("th", { scope: "row" }, title), times[n].map(cell)),
  );
  return element(
    "div",
    { class: `class ${priority}` },
    element("h3", {}, priority),
    element(
      "div",
      { class: "depth" },
      figure(running, "running"),
      figure(waiting, "waiting"),
      sparkline(depths),
    ),
    element(
      "table",
      {},
      element("thead", {}, element("tr", {}, element("th", {}), titles)),
      element("tbody", {}, rows),
    ),
  );
}

function sparkline(depths) {
  const most = Math.max(...depths.map(([, depth]) => depth));
  const line = depths.map(([age, depth]) => `${age},${-depth / Math.max(4, most)}`).join(" ");
  return shape(
    "svg",
    {
      viewBox: `${-RECENT_SECONDS} -1.05 ${RECENT_SECONDS} 1.1`,
      preserveAspectRatio: "none",
      role: "img",
    },
    shape("title", {}, `At most ${number(most)} waiting in the last minute`),
    shape("polygon", { points: `${depths[0][0]},0 ${line} 0,0` }),
    shape("polyline", { points: line }),
  );
}

byId("scope").addEventListener("change", draw);
