// Each app as a graph of its deployments, with their replicas and the nodes that those are on.

import { byId, element, name, shape, show } from "./dom.js";
import { drawEdges, layers } from "./graph.js";
import { nodeName } from "./names.js";
import { counted } from "./words.js";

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
    return [...byApp].map(([app, own]) =>
      appView(
        app,
        apps.find((a) => a.name === app),
        own,
      ),
    );
  });
  const hasFlow = apps.some((app) => app.flow.length);
  byId("graph-note").textContent = hasFlow
    ? "Solid arrows carry values, and dashed ones are handles"
    : "";
  show(
    byId("nodes"),
    deployments.flatMap((each) => each.replicas),
    nodesView,
  );
}

/** `app` is undefined until all of it is ready. */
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
    const column = element("div", { class: "layer" }, boxes);
    column.style.setProperty("--depth", Math.min(depth, 4));
    return column;
  });
  const paths = edges.map(({ from, to, kind }) => {
    const ends = { "data-from": names.indexOf(from), "data-to": names.indexOf(to) };
    return shape("g", { class: `edge ${kind}`, ...ends }, shape("path", {}), shape("polygon", {}));
  });
  const graph = element(
    "div",
    { class: "graph" },
    shape("svg", { "aria-hidden": true }, paths),
    columns,
  );
  resizes.observe(graph);

  const route = app?.route ? element("code", {}, name(app.route)) : null;
  const heading = element(
    "h3",
    {},
    name(title),
    route,
    !app && element("small", {}, "not in service"),
  );
  return element("div", { class: columns.length > 1 ? "app wide" : "app" }, heading, graph);
}

function box(versions, index) {
  const newest = versions.at(-1);
  const replicas = versions.flatMap((each) => each.replicas);
  const ready = replicas.filter((each) => each.state === "ready").length;
  const silent = replicas.filter((each) => each.state === "unresponsive").length;
  const facts = [
    newest.wanted_replicas || ready
      ? `${ready} of ${newest.wanted_replicas} ready`
      : "scaled to zero",
    newest.layers && `layers ${newest.layers[0]} to ${newest.layers[1]}`,
    versions.length > 1 && "updating",
    silent > 0 && `${silent} unresponsive`,
    newest.died > 0 && `${newest.died} died`,
  ];
  const places = [...Map.groupBy(replicas, (each) => each.node)].map(([node, own]) =>
    element("li", {}, dots(own), nodeName(node)),
  );
  const isUnwell = newest.error || silent || (newest.wanted_replicas && !ready);
  return element(
    "div",
    { class: isUnwell ? "box unwell" : "box", "data-index": index },
    element("b", {}, name(newest.name)),
    upstreamView(newest.upstreamModels),
    element("ul", {}, places, element("li", { class: "facts" }, facts.filter(Boolean).join(" · "))),
    newest.error ? element("p", { class: "problem" }, newest.error) : null,
  );
}

function upstreamView(models) {
  if (!models.length) return null;
  const ids = models.map(({ id }) => id).join(", ");
  return element("p", { class: "quiet" }, name(models[0].description), name(ids));
}

function dots(replicas) {
  const each = replicas.map(({ state, pid }) => {
    const title = pid ? `${state}, pid ${pid}` : state;
    return element("i", { class: "replica", "data-state": state, role: "img", title });
  });
  return element("span", { class: "replicas" }, each);
}

function nodesView(replicas) {
  return [...Map.groupBy(replicas, (each) => each.node)].map(([node, own]) =>
    element(
      "li",
      {},
      node && "Node",
      element("b", {}, nodeName(node)),
      counted(own.length, "replica"),
    ),
  );
}
