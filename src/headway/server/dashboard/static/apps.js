// Draws each app as a graph of its deployments and their replicas, and lists those that have died.

import { byId, element, name, show, svg } from "./dom.js";
import { counted, nodeName, timestamp } from "./format.js";

const ARROWHEAD = 6;
const RECENT_MINUTES = 10;

const resizes = new ResizeObserver((entries) => entries.forEach((each) => drawEdges(each.target)));

export function showApps({ apps, deployments: listed, deaths, upstream_models: upstreamModels }) {
  const deployments = listed.map((each) => ({
    ...each,
    died: deaths.filter(({ app, deployment }) => app === each.app && deployment === each.name).length,
    upstreamModels: upstreamModels.filter(({ tag }) => tag === each.tag),
  }));
  show(byId("apps"), { apps, deployments }, () => {
    resizes.disconnect();
    const byApp = Map.groupBy(deployments, (each) => each.app);
    const appNamed = (title) => apps.find((app) => app.name === title);
    return [...byApp].map(([title, own]) => appView(title, appNamed(title), own));
  });
  const hasFlow = apps.some((app) => app.flow.length);
  byId("graph-note").textContent = hasFlow
    ? "Solid arrows carry values, and dashed ones are handles"
    : "";
  const replicas = deployments.flatMap((each) => each.replicas);
  show(byId("nodes"), replicas, nodesView);
}

/** A replacement would otherwise hide the death of a replica or of the controller. */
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

/** `app` is undefined until all of its deployments are ready. */
function appView(title, app, deployments) {
  // During an update, two versions have one name.
  const versions = Map.groupBy(deployments, (each) => each.name);
  const edges = [
    ...(app?.flow ?? []).map(([from, to]) => ({ from, to, kind: "value" })),
    ...deployments.flatMap(({ name: from, uses }) =>
      uses.map((to) => ({ from, to, kind: "handle" })),
    ),
  ].filter(({ from, to }) => from !== to && versions.has(from) && versions.has(to));

  const names = [...versions.keys()];
  const columns = layers(names, edges).map((layer, depth) => {
    const boxes = layer.map((each) => box(versions.get(each), names.indexOf(each)));
    const column = element("div.layer", boxes);
    column.style.setProperty("--depth", Math.min(depth, 4));
    return column;
  });
  const paths = edges.map(({ from, to, kind }) => {
    const ends = { "data-from": names.indexOf(from), "data-to": names.indexOf(to) };
    return svg(`g.edge.${kind}`, ends, svg("path"), svg("polygon"));
  });
  const graph = element("div.graph", svg("svg", { "aria-hidden": true }, paths), columns);
  resizes.observe(graph);

  const route = app?.route ? element("code", name(app.route)) : null;
  const heading = element("h3", name(title), route, !app && element("small", "not in service"));
  return element(columns.length > 1 ? "div.app.wide" : "div.app", heading, graph);
}

function box(versions, index) {
  const newest = versions.at(-1);
  const replicas = versions.flatMap((each) => each.replicas);
  const ready = replicas.filter((each) => each.state === "ready").length;
  const unresponsive = replicas.filter((each) => each.state === "unresponsive").length;
  const facts = [
    newest.wanted_replicas || ready
      ? `${ready} of ${newest.wanted_replicas} ready`
      : "scaled to zero",
    newest.layers && `layers ${newest.layers[0]} to ${newest.layers[1]}`,
    versions.length > 1 && "updating",
    unresponsive > 0 && `${unresponsive} unresponsive`,
    newest.died > 0 && `${newest.died} died`,
  ];
  const places = [...Map.groupBy(replicas, (each) => each.node)].map(([node, own]) =>
    element("li", dots(own), nodeName(node)),
  );
  const isUnhealthy = newest.error || unresponsive || (newest.wanted_replicas && !ready);
  return element(
    isUnhealthy ? "div.box.unhealthy" : "div.box",
    { "data-index": index },
    element("b", name(newest.name)),
    upstreamView(newest.upstreamModels),
    element("ul", places, element("li.facts", facts.filter(Boolean).join(" · "))),
    newest.error ? element("p.problem", newest.error) : null,
  );
}

function upstreamView(models) {
  if (!models.length) return null;
  const ids = models.map(({ id }) => id).join(", ");
  return element("p.quiet", name(models[0].description), name(ids));
}

function dots(replicas) {
  const each = replicas.map(({ state, pid }) => {
    const title = pid ? `${state}, pid ${pid}` : state;
    return element("i.replica", { "data-state": state, role: "img", title });
  });
  return element("span.replicas", each);
}

function nodesView(replicas) {
  return [...Map.groupBy(replicas, (each) => each.node)].map(([node, own]) =>
    element("li", node && "Node", element("b", nodeName(node)), counted(own.length, "replica")),
  );
}

/** Groups names so that edges lead to later layers. A cycle is broken at its first name. */
function layers(names, edges) {
  const result = [];
  const left = new Set(names);
  while (left.size) {
    const blocked = new Set(edges.filter((edge) => left.has(edge.from)).map((edge) => edge.to));
    const free = [...left].filter((each) => !blocked.has(each));
    result.push(free.length ? free : [...left].slice(0, 1));
    result.at(-1).forEach((each) => left.delete(each));
  }
  return result;
}

/** The style sheet places the boxes: side by side, or as an indented list if there is no room. */
function drawEdges(graph) {
  const boxes = new Map([...graph.querySelectorAll(".box")].map((box) => [box.dataset.index, box]));
  const isList = getComputedStyle(graph).flexDirection === "column";
  for (const edge of graph.querySelectorAll(".edge")) {
    const [from, to] = [edge.dataset.from, edge.dataset.to].map((index) => sides(boxes.get(index)));
    const [path, head] = edge.children;
    const [x, y] = [to.left - ARROWHEAD, to.middle];
    const [bend, trunk] = [Math.max(20, (x - from.right) / 2), Math.min(from.left, x) - 12];
    const elbow = `M${from.left} ${from.middle}H${trunk}V${y}H${x}`;
    const controls = `${from.right + bend} ${from.middle} ${x - bend} ${y}`;
    path.setAttribute("d", isList ? elbow : `M${from.right} ${from.middle}C${controls} ${x} ${y}`);
    const half = ARROWHEAD / 1.5;
    head.setAttribute("points", `${x},${y - half} ${to.left},${y} ${x},${y + half}`);
  }
}

function sides({ offsetLeft: left, offsetTop: top, offsetWidth: width, offsetHeight: height }) {
  return { left, right: left + width, middle: top + height / 2 };
}
