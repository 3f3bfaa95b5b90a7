// The replicas and controllers that have died, which a replacement would otherwise hide.

import { byId, element, name, show } from "./dom.js";
import { counted, nodeName, timestamp } from "./format.js";

const RECENT_MINUTES = 10;

export function showDeaths({ deaths, date }) {
  const recent = deaths.filter(({ time }) => time > date - 60 * RECENT_MINUTES).length;
  byId("recent-deaths").textContent = recent
    ? `${counted(recent, "process", "processes")} died in the last ${RECENT_MINUTES} min`
    : "";
  byId("deaths-panel").hidden = deaths.length === 0;
  show(byId("deaths"), deaths, () => deaths.toReversed().map(deathView));
}

function deathView({ time, app, deployment, pid, node, cause }) {
  const who = element(
    "p.quiet",
    element("b", name(app && app !== deployment ? `${deployment} (${app})` : deployment)),
    pid ? element("span", `pid ${pid}`) : null,
    node ? nodeName(node) : null,
    element("time", timestamp(time)),
  );
  return element("li", who, element("p.problem", cause));
}
