// The requests at each deployment now, by tenant and class.

import { byId, element, name, show, table } from "./dom.js";
import { CLASSES, deploymentName, number } from "./format.js";

const MOST_SHOWN = 10;

export function showQueues({ queues, is_complete: isComplete }) {
  byId("queue-note").textContent = isComplete
    ? ""
    : "Some figures are old: a process is slow to answer";
  const groups = Map.groupBy(queues, (row) => JSON.stringify([row.tag, row.tenant]));
  const waiting = (rows) => rows.reduce((sum, row) => sum + row.waiting, 0);
  const longest = [...groups.values()].sort((a, b) => waiting(b) - waiting(a));
  show(byId("queues"), longest, () => {
    if (!longest.length) return element("p.empty", "No request is waiting or running.");
    const more = longest.length - MOST_SHOWN;
    const rest = more > 0 ? [element("p.quiet", `and ${more} shorter queues`)] : [];
    return [queuesView(longest.slice(0, MOST_SHOWN)), ...rest];
  });
}

function queuesView(groups) {
  const classes = CLASSES.map((each) => element(`th.swatch.${each}`, { title: each }, each));
  const titles = [element("th", "Deployment"), element("th.words.tenant", "Tenant"), ...classes];
  return table(titles, groups.map(row), element("caption.quiet", "waiting + running"));
}

function row(queues) {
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
