"""Draws an app: which deployments have handles to which, and how a graph's values flow."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from headway.deployments.graph.build import build
from headway.deployments.graph.execution import INPUT, GraphHandle
from headway.deployments.specs import DeploymentSpec


class GraphLayout(NamedTuple):
    labels: dict[str, str]
    edges: dict[str, list[str]]
    """The nodes that each node depends on."""


def as_text(layout: GraphLayout) -> str:
    """Draws trees, in which each node's children are its dependencies."""
    labels, edges = layout
    lines, seen = [], set[str]()

    def draw(node: str, lead: str, indent: str) -> None:
        again = node in seen and bool(edges[node])
        lines.append(f"{lead}{labels[node]}{' (see above)' if again else ''}")
        seen.add(node)
        for index, child in enumerate([] if again else edges[node], 1):
            last = index == len(edges[node])
            draw(child, indent + ("└─ " if last else "├─ "), indent + ("   " if last else "│  "))

    needed = {child for children in edges.values() for child in children}
    for top in labels:
        if top not in needed:
            draw(top, "", "")
    return "\n".join(lines)


def as_mermaid(layout: GraphLayout) -> str:
    """Solid arrows carry values, and dotted ones are handles."""
    labels, edges = layout
    ids = {node: f"n{index}" for index, node in enumerate(labels)}
    lines = [f'{ids[node]}["{_escaped(label)}"]' for node, label in labels.items()]
    for node, children in edges.items():
        for child in children:
            a, b = ids[node], ids[child]
            lines.append(f"{a} -.-> {b}" if child.startswith("deployment ") else f"{b} --> {a}")
    return "\n    ".join(["flowchart LR", *lines])


def of_running(deployments: Sequence[Mapping[str, Any]]) -> GraphLayout:
    """Lays out the deployments in a server's `/status`."""
    layout = GraphLayout({}, {})
    for each in deployments:
        node = f"deployment {each['app']!r}"
        nodes = [replica["node"] or "no node yet" for replica in each["replicas"]]
        place = _place(each.get("layers"), nodes or ["no node"])
        layout.labels[node + each["name"]] = each["name"] + place
        layout.edges[node + each["name"]] = [node + name for name in each["uses"]]
    for children in layout.edges.values():
        children[:] = [child for child in children if child in layout.labels]
    return layout


def of_app(root: object) -> GraphLayout:
    app, handle = build(root, "app")
    specs = {spec.key.deployment: spec for spec in app.deployments}
    labels, edges = layout = GraphLayout({}, {})

    def add(node: str, label: str, sources: list[str], spec: DeploymentSpec | None) -> str:
        if node not in labels:
            labels[node] = label + (_replicas(spec) if spec else "")
            uses = spec.uses if spec else ()
            edges[node] = sources + [add(f"deployment {n}", n, [], specs[n]) for n in uses]
        return node

    if not isinstance(handle, GraphHandle):
        name = handle.deployment_name
        add(f"deployment {name}", name, [], specs[name])
        return layout
    for index, (key, method, _, sources) in enumerate(handle._steps):
        inputs = [add("input", "input", [], None) if n == INPUT else f"step {n}" for n in sources]
        spec = next(spec for spec in app.deployments if spec.pinned == key)
        label = f"{spec.key.deployment}.{method}".removesuffix(".__call__")
        add(f"step {index}", label, inputs, spec)
    return layout


def _place(layers: Sequence[int] | None, nodes: Sequence[str]) -> str:
    return f" ({f'layers {layers[0]} to {layers[-1]} ' if layers else ''}on {', '.join(nodes)})"


def _replicas(spec: DeploymentSpec) -> str:
    if spec.traits.nodes:
        return _place(spec.traits.status.get("layers"), spec.traits.nodes)
    if scaling := spec.options.autoscaling_config:
        return f" ({scaling.min_replicas} to {scaling.max_replicas} replicas)"
    return f" ({spec.options.num_replicas} replicas)" if spec.options.num_replicas > 1 else ""


def _escaped(label: str) -> str:
    return "".join(c if c.isalnum() or c in " ._/()-" else f"#{ord(c)};" for c in label)
