"""Draws an app: which deployments have handles to which, and how a graph's values flow."""

from headway.deployments.build import build
from headway.deployments.graph import INPUT, GraphHandle
from headway.deployments.specs import DeploymentSpec

_Edges = dict[str, list[str]]


def as_text(root: object) -> str:
    """A tree in which each line is needed by the one that it hangs from."""
    top, labels, edges = _layout(root)
    lines, seen = [], set[str]()

    def draw(node: str, lead: str, indent: str) -> None:
        again = node in seen and bool(edges[node])
        lines.append(f"{lead}{labels[node]}{' (see above)' if again else ''}")
        seen.add(node)
        for index, child in enumerate([] if again else edges[node], 1):
            last = index == len(edges[node])
            draw(child, indent + ("└─ " if last else "├─ "), indent + ("   " if last else "│  "))

    draw(top, "", "")
    return "\n".join(lines)


def as_mermaid(root: object) -> str:
    """Solid arrows carry values, and dotted ones are handles."""
    _, labels, edges = _layout(root)
    ids = {node: f"n{index}" for index, node in enumerate(labels)}
    lines = [f'{ids[node]}["{_escaped(label)}"]' for node, label in labels.items()]
    for node, children in edges.items():
        for child in children:
            is_handle = child.startswith("deployment ")
            lines.append(
                f"{ids[node]} -.-> {ids[child]}" if is_handle else f"{ids[child]} --> {ids[node]}"
            )
    return "\n    ".join(["flowchart LR", *lines])


def _layout(root: object) -> tuple[str, dict[str, str], _Edges]:
    app, handle = build(root, "app")
    specs = {spec.key.deployment: spec for spec in app.deployments}
    labels: dict[str, str] = {}
    edges: _Edges = {}

    def add(node: str, label: str, sources: list[str], spec: DeploymentSpec | None) -> str:
        if node not in labels:
            labels[node] = label + (_replicas(spec) if spec else "")
            uses = spec.uses if spec else ()
            edges[node] = sources + [add(f"deployment {n}", n, [], specs[n]) for n in uses]
        return node

    if not isinstance(handle, GraphHandle):
        name = handle.deployment_name
        return add(f"deployment {name}", name, [], specs[name]), labels, edges
    for index, (key, method, _, sources) in enumerate(handle.steps):
        inputs = [add("input", "input", [], None) if n == INPUT else f"step {n}" for n in sources]
        spec = next(spec for spec in app.deployments if spec.pinned == key)
        label = f"{spec.key.deployment}.{method}".removesuffix(".__call__")
        top = add(f"step {index}", label, inputs, spec)
    return top, labels, edges


def _replicas(spec: DeploymentSpec) -> str:
    if scaling := spec.options.autoscaling_config:
        return f" ({scaling.min_replicas} to {scaling.max_replicas} replicas)"
    return f" ({spec.options.num_replicas} replicas)" if spec.options.num_replicas > 1 else ""


def _escaped(label: str) -> str:
    return "".join(c if c.isalnum() or c in " ._/()-" else f"#{ord(c)};" for c in label)
