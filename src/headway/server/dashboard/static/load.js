// The load: each priority class's queue depth and recent latencies, and each tenant's queues.

import { byId, element, name, setOptions, show, svg, table } from "./dom.js";
import { CLASSES, deploymentName, duration, number } from "./format.js";

const MEASURES = {
  queue_wait: "Time in queue",
  first_token: "First token",
  between_tokens: "Between tokens",
  duration: "Whole request",
};
const QUANTILES = { median: 0.5, p95: 0.95 };
const RECENT_SECONDS = 60;
const MAX_QUEUES = 10;

/** The last minute's snapshots of the load, the oldest first. */
let snapshots = [];
/** The newest snapshot that is over a minute old. Without one, the counts are since the start. */
let baseline = null;

export function showLoad({ deployments, load }) {
  const tags = [...new Set(deployments.map((each) => each.tag))];
  const options = tags.map((tag) => [tag, deploymentName(tag)]);
  setOptions(byId("scope"), [["", "All deployments"], ...options]);
  if (load.at !== snapshots.at(-1)?.at) snapshots.push(load);
  while (snapshots[0].at <= load.at - RECENT_SECONDS) baseline = snapshots.shift();
  draw();
  showQueues(load);
}

function draw() {
  const scope = byId("scope").value;
  const period = baseline && snapshots.at(-1).at - baseline.at;
  const covered = period ? `over the last ${duration(period)}` : "since the server started";
  byId("period").textContent = `Latencies ${covered}`;
  const states = CLASSES.map((priority) =>
    stateOf(priority, (row) => row.priority === priority && (!scope || `${row.tag}` === scope)),
  );
  show(byId("classes"), states, () => states.map(classView));
}

function stateOf(priority, isWanted) {
  const latest = snapshots.at(-1);
  const total = (snapshot, what) =>
    snapshot.queues.filter(isWanted).reduce((n, row) => n + row[what], 0);
  const times = Object.keys(MEASURES).map((measure) => {
    const counts = countsOf((row) => row.measure === measure && isWanted(row));
    return Object.values(QUANTILES).map((part) =>
      formatLatency(quantile(part, counts, latest.bounds), latest),
    );
  });
  const depths = snapshots.map((each) => [Math.round(each.at - latest.at), total(each, "waiting")]);
  const [waiting, running] = ["waiting", "running"].map((what) => total(latest, what));
  return { priority, waiting, running, depths, times };
}

/** The first and last buckets have only one end. */
function formatLatency(seconds, { bounds }) {
  if (seconds === null) return null;
  if (seconds <= bounds[0]) return `< ${duration(bounds[0])}`;
  return seconds === Infinity ? `> ${duration(bounds.at(-1))}` : duration(seconds);
}

function classView({ priority, waiting, running, depths, times }) {
  const figure = (count, word) => element("p", element("b", number(count)), element("small", word));
  const cell = (text) => element(text ? "td" : "td.none", text ?? "–");
  const titles = Object.keys(QUANTILES).map((title) => element("th", title));
  const rows = Object.values(MEASURES).map((title, n) =>
    element("tr", element("th", { scope: "row" }, title), times[n].map(cell)),
  );
  return element(
    `div.class.${priority}`,
    element("h3", priority),
    element("div.depth", figure(running, "running"), figure(waiting, "waiting"), sparkline(depths)),
    table([element("th"), ...titles], rows),
  );
}

function sparkline(depths) {
  const most = Math.max(...depths.map(([, depth]) => depth));
  const line = depths.map(([age, depth]) => `${age},${-depth / Math.max(4, most)}`).join(" ");
  const viewBox = `${-RECENT_SECONDS} -1.05 ${RECENT_SECONDS} 1.1`;
  return svg(
    "svg",
    { viewBox, preserveAspectRatio: "none", role: "img" },
    svg("title", `At most ${number(most)} waiting in the last minute`),
    svg("polygon", { points: `${depths[0][0]},0 ${line} 0,0` }),
    svg("polyline", { points: line }),
  );
}

export function forgetLatencies() {
  [snapshots, baseline] = [[], null];
}

/** The buckets of the rows that `isWanted`, added up. */
function countsOf(isWanted) {
  const { bounds, latencies } = snapshots.at(-1);
  const before = new Map(baseline?.latencies.filter(isWanted).map((row) => [row.tag, row.counts]));
  const sums = Array(bounds.length + 1).fill(0);
  for (const { tag, counts } of latencies.filter(isWanted)) {
    const increments = counts.map((count, n) => count - (before.get(tag)?.[n] ?? 0));
    const wasReset = increments.some((count) => count < 0); // its app was deployed anew
    (wasReset ? counts : increments).forEach((count, n) => (sums[n] += count));
  }
  return sums;
}

/** Interpolated within its bucket, as Prometheus does. Infinity beyond the last bound. */
function quantile(part, counts, bounds) {
  let rank = part * counts.reduce((sum, count) => sum + count);
  if (!rank) return null;
  for (const [n, upper] of bounds.entries()) {
    const lower = bounds[n - 1] ?? 0;
    if (rank <= counts[n]) return lower + ((upper - lower) * rank) / counts[n];
    rank -= counts[n];
  }
  return Infinity;
}

function showQueues({ queues, is_complete: isComplete }) {
  byId("queue-note").textContent = isComplete
    ? ""
    : "Some figures are old: a process is slow to answer";
  const groups = Map.groupBy(queues, (row) => JSON.stringify([row.tag, row.tenant]));
  const waiting = (rows) => rows.reduce((sum, row) => sum + row.waiting, 0);
  const longest = [...groups.values()].sort((a, b) => waiting(b) - waiting(a));
  show(byId("queues"), longest, () => {
    if (!longest.length) return element("p.empty", "No request is waiting or running.");
    const more = longest.length - MAX_QUEUES;
    const rest = more > 0 ? [element("p.quiet", `and ${more} shorter queues`)] : [];
    return [queuesView(longest.slice(0, MAX_QUEUES)), ...rest];
  });
}

function queuesView(groups) {
  const classes = CLASSES.map((each) => element(`th.swatch.${each}`, { title: each }, each));
  const titles = [element("th", "Deployment"), element("th.words.tenant", "Tenant"), ...classes];
  return table(titles, groups.map(queueRow), element("caption.quiet", "waiting + running"));
}

function queueRow(queues) {
  const [{ tag, tenant }] = queues;
  const cells = CLASSES.map((priority) => {
    const queue = queues.find((each) => each.priority === priority);
    if (!queue) return element("td.none", "–");
    const running = element("span.none", ` + ${number(queue.running)}`);
    return element("td", element("b", number(queue.waiting)), running);
  });
  const deployment = element("th", { scope: "row" }, name(deploymentName(tag)));
  return element("tr", deployment, element("td.words", name(tenant)), cells);
}

byId("scope").addEventListener("change", draw);
