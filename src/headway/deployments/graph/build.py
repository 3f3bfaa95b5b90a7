"""Turns what `bind` made into an app's spec, and refuses what could not run."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from headway.deployments.errors import InvalidApp
from headway.deployments.graph.execution import INPUT, GraphHandle, GraphStep, Placeholder
from headway.deployments.graph.nodes import Application, CallNode, Deployment, method_of
from headway.deployments.graph.pickling import dumps, fingerprint
from headway.deployments.options import MAX_ONGOING_REQUESTS
from headway.deployments.replica.ingress import INGRESS
from headway.deployments.routing.handle import DeploymentHandle
from headway.deployments.specs import AppSpec, DeploymentKey, DeploymentSpec, Entrypoint, HttpStyle
from headway.exceptions import InvalidRequest
from headway.runtime.api.graphs import GraphNode, InputNode, substitute
from headway.runtime.core.batch_pool import batch_function
from headway.runtime.core.signatures import is_generator, methods_of
from headway.runtime.session import current_backend
from headway.urgency import parse_priority

_REQUEST_NAME = re.compile(r"req|(.*_)?request")
_REQUEST_TYPE = re.compile(
    r"(<class '|.*([lL]ist|Optional)\[)?"
    r"((starlette|fastapi)\.(requests\.)?)?Request('>|\]| \| None)?"
)

Handle = DeploymentHandle | GraphHandle
Override = Callable[[str, Deployment], Deployment]
"""Given a deployment's name in its app, returns it with the options that it is to run with."""


@dataclass(frozen=True, eq=False)
class Deferred(GraphNode):
    """An argument that is computed each time that its app is built. It may add deployments."""

    compute: Callable[["AppBuilder"], object]


def build(
    root: object,
    name: str,
    *,
    to_run: bool = False,
    restarts: int = 0,
    override: Override | None = None,
) -> tuple[AppSpec, Handle]:
    """Without `to_run` the app is only to be drawn, and building it starts no runtime.

    `restarts` is part of the versions of the user's deployments, and not of built-in ones.
    """
    if isinstance(root, Deployment):
        raise TypeError(f"bind the deployment first: serve.run({root.name}.bind(...))")
    if not isinstance(root, Application | CallNode):
        raise TypeError(f"an app is what a deployment's bind returns; got {root!r:.60}")
    builder = AppBuilder(name, to_run, restarts, override)
    try:
        handle = builder.handle(root)
        if isinstance(handle, GraphHandle):
            handle = replace(handle, _app=name)
    except RecursionError:
        raise InvalidRequest("the app's arguments contain themselves, or nest too deeply") from None
    application = root if isinstance(root, Application) else root.application
    deployment, settings = application._deployment, builder.add(application).options
    specs = list(builder.specs.values())
    entrypoint = Entrypoint(
        dumps(handle, "the graph"),
        _http_style(deployment.func_or_class) if isinstance(root, Application) else "json",
        None if settings.priority is None else parse_priority(settings.priority),
        settings.route_prefix or "/",
        needs_body=_needs_argument(handle, deployment.func_or_class),
        has_ingress=isinstance(root, Application) and hasattr(deployment.func_or_class, INGRESS),
        flow=_edges(handle._steps, specs) if isinstance(handle, GraphHandle) else (),
        restarts=restarts,
    )
    return AppSpec(name, specs, entrypoint, settings.route_prefix is not None), handle


class AppBuilder:
    """Walks a bound app, and collects a spec for each deployment in it."""

    def __init__(self, app: str, to_run: bool, restarts: int, override: Override | None) -> None:
        self.specs: dict[object, DeploymentSpec] = {}
        self.app = app
        self.to_run = to_run
        self._restarts = restarts
        self._override = override
        self._names: set[str] = set()
        self._path: list[GraphNode] = []  # the nodes that are being built
        self._uses: list[list[str]] = [[]]  # what each deployment on the path uses

    def handle(self, node: GraphNode) -> Handle:
        if isinstance(node, InputNode):
            raise InvalidRequest(
                "an InputNode cannot be a constructor's argument; bind it to a method: "
                "Model.bind().method.bind(x)"
            )
        if isinstance(node, CallNode):
            steps: dict[CallNode, tuple[int, GraphStep]] = {}
            self._step(node, steps)
            return GraphHandle([step for _, step in steps.values()])
        assert isinstance(node, Application)
        spec = self.add(node)
        return (spec.traits.handle_class or DeploymentHandle)(spec.key)

    def _argument(self, node: GraphNode) -> object:
        if not isinstance(node, Deferred):
            return self.handle(node)
        if self.to_run:
            current_backend()  # starts the runtime, since the value may depend on the cluster
        return node.compute(self)

    def add(self, node: Application) -> DeploymentSpec:
        """Adds a deployment once, and records that the one being built uses it."""
        deployment = node._deployment
        # A function has no state, so all of its nodes share one deployment.
        identity = node if inspect.isclass(deployment.func_or_class) else deployment
        if identity not in self.specs:
            name = self._unique_name(deployment.name)
            if self._override:
                deployment = self._override(name, deployment)
            self._enter(node)
            self._uses.append([])
            arguments = substitute((node._args, dict(node._kwargs)), GraphNode, self._argument)
            self._path.pop()
            uses = tuple(dict.fromkeys(self._uses.pop()))
            spec = _make_spec(DeploymentKey(self.app, name), deployment, arguments, uses)
            if self._restarts and not spec.traits.is_built_in:
                spec = replace(spec, version=fingerprint((spec.version, self._restarts)))
            duplicates = sum(other.version == spec.version for other in self.specs.values())
            pinned = DeploymentKey(self.app, deployment.name, f"{spec.version}-{duplicates}")
            self.specs[identity] = replace(spec, pinned=pinned)
        self._uses[-1].append(self.specs[identity].key.deployment)
        return self.specs[identity]

    def _step(self, node: CallNode, steps: dict[CallNode, tuple[int, GraphStep]]) -> int:
        if node in steps:
            return steps[node][0]
        sources: dict[int, int] = {}

        def placeholder(each: GraphNode) -> Any:
            if isinstance(each, InputNode):
                return Placeholder(sources.setdefault(INPUT, len(sources)), each._path)
            if isinstance(each, CallNode):
                source = self._step(each, steps)
                return Placeholder(sources.setdefault(source, len(sources)))
            return self.handle(each)

        spec = self.add(node.application)
        self._enter(node)
        args, kwargs = substitute((node.args, dict(node.kwargs)), GraphNode, placeholder)
        self._path.pop()
        template = dumps((args, kwargs), f"the arguments of {_label(node)}")
        found = [each if type(each) is Placeholder else None for each in args]
        is_plain = not kwargs and found == [Placeholder(index) for index in range(len(sources))]
        step = GraphStep(spec.pinned, node.method, None if is_plain else template, tuple(sources))
        steps[node] = len(steps), step
        return steps[node][0]

    def _enter(self, node: GraphNode) -> None:
        if node in self._path:
            cycle = [*self._path[self._path.index(node) :], node]
            raise InvalidRequest(f"the graph has a cycle: {' needs '.join(map(_label, cycle))}")
        self._path.append(node)

    def _unique_name(self, wanted: str) -> str:
        name, number = wanted, 0
        while name in self._names:
            number += 1
            name = f"{wanted}_{number}"
        self._names.add(name)
        return name


def _label(node: Any) -> str:
    if isinstance(node, CallNode):
        return f"{node.application._deployment.name}.{node.method}".removesuffix(".__call__")
    return str(node._deployment.name)


def _make_spec(
    key: DeploymentKey, deployment: Deployment, arguments: Any, uses: tuple[str, ...]
) -> DeploymentSpec:
    target, options, name = deployment.func_or_class, deployment._settings, key.deployment
    config = options.user_config
    if config is not None and not method_of(target, "reconfigure"):
        raise InvalidApp(f"{name} has a user_config, so it needs a method reconfigure(config)")
    members = methods_of(target).values() if inspect.isclass(target) else [target]
    batches = [int(pool.limits.max_size) for each in members if (pool := batch_function(each))]
    ongoing = options.max_ongoing_requests or max([MAX_ONGOING_REQUESTS, *batches])
    has_ingress = hasattr(target, INGRESS)
    code = dumps((target, *arguments), f"{name} or what it refers to", has_ingress=has_ingress)
    fixed = (  # a change to any of these needs new replicas
        target,
        arguments,
        sorted(options.ray_actor_options.items()),
        options.device,
        options.max_replicas_per_node,
        deployment._traits.plan,
    )
    return DeploymentSpec(
        key,
        replace(options, name=name, user_config=None, max_ongoing_requests=ongoing),
        code,
        None if config is None else dumps(config, f"the user_config of {name}"),
        fingerprint((deployment.name, *fixed, config is None), has_ingress=has_ingress),
        pinned=key,
        traits=deployment._traits,
        checks_health=bool(method_of(target, "check_health")),
        takes_http=_http_style(target) == "asgi",
        uses=uses,
    )


def _edges(steps: Sequence[GraphStep], specs: list[DeploymentSpec]) -> tuple[tuple[str, str], ...]:
    names = {spec.pinned: spec.key.deployment for spec in specs}
    pairs = ((steps[n].key, step.key) for step in steps for n in step.sources if n != INPUT)
    return tuple(dict.fromkeys((names[producer], names[consumer]) for producer, consumer in pairs))


def _needs_argument(handle: Handle, target: Any) -> bool:
    """Whether an HTTP request to the app must have a body."""
    if isinstance(handle, GraphHandle):
        return any(INPUT in step.sources for step in handle._steps)
    named = [each for each in _parameters(target) if each.kind < each.VAR_POSITIONAL]
    return any(each.default is each.empty for each in named)


def _parameters(target: Any) -> list[inspect.Parameter]:
    """Those of a deployment's `__call__`, without `self`."""
    call = method_of(target, "__call__")
    parameters = list(inspect.signature(call).parameters.values()) if call else []
    is_unbound = inspect.isclass(target) and not isinstance(
        inspect.getattr_static(target, "__call__", None), staticmethod | classmethod
    )
    takes_self = is_unbound and parameters and parameters[0].kind < inspect.Parameter.VAR_POSITIONAL
    return parameters[1:] if takes_self else parameters


def _http_style(target: Any) -> HttpStyle | None:
    if hasattr(target, INGRESS):
        return "asgi"
    if (call := method_of(target, "__call__")) is None:
        return None
    if not (parameters := _parameters(target)):
        return "asgi"
    first = parameters[0]
    if first.annotation is first.empty and _REQUEST_NAME.fullmatch(first.name):
        return "asgi"
    # As text, since annotations may be strings, and Starlette may not be imported.
    if any(_REQUEST_TYPE.fullmatch(str(each.annotation)) for each in parameters):
        return "asgi"
    return "json-stream" if is_generator(call) else "json"
