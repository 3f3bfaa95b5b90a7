"""What passes between a deploying program, the controller and the callers of deployments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from headway.deployments.options import DeploymentOptions
from headway.runtime.refs import ObjectRef

HttpStyle = Literal["asgi", "json", "json-stream"]
Metadata = Mapping[str, Any]
"""What a built-in deployment publishes about itself in the routing table."""


class DeploymentKey(NamedTuple):
    app: str
    deployment: str
    identity: str = ""
    """Pins the key to one version. If empty, the key follows updates. A graph's steps are pinned,
    since one call must not mix the nodes of two versions."""


@dataclass(frozen=True)
class DeploymentTraits:
    """How one of Headway's own deployments differs from a user's, which has these defaults."""

    is_built_in: bool = False
    """Its code never holds the GIL for long, and its errors need no traceback."""
    handle_class: Callable[[DeploymentKey], Any] | None = None
    """A subclass of `DeploymentHandle`, which may give calls a routing key, or resume streams."""
    max_attempts: int = 1
    """How many replicas may die under a call before the call fails. Streams are never retried."""
    has_own_queue: bool = False
    """Its instance orders calls, enforces their deadlines and reports its work from `_stats()`.
    The replica then sets no limit on concurrent calls."""
    counts_calls: bool = True
    """Whether its calls count as requests in the metrics."""
    check_metadata: Callable[[Sequence[Metadata], Sequence[Metadata]], None] | None = None
    """Set if its instance has `_metadata()`. Before an app goes into service, the controller passes
    it the metadata of the other apps and of this one. It refuses the app by raising."""
    nodes: tuple[str, ...] = ()
    """The node that each replica should run on, if that was planned."""
    memory: int = 0
    """The bytes that each replica reserves."""
    status: Mapping[str, Any] = field(default_factory=dict)
    """Extra fields for its entry in `/status`."""
    plan: Any = None
    """Whatever its placement was derived from. Another plan makes another version."""


@dataclass(frozen=True)
class DeploymentSpec:
    """Users' code and values stay pickled until they reach a replica."""

    key: DeploymentKey
    options: DeploymentOptions
    """With the limit on ongoing requests filled in, and without the user's config."""
    code: bytes
    """The class or function, and its constructor's arguments."""
    user_config: bytes | None
    version: str
    pinned: DeploymentKey
    """The key of this version. Specs with equal ones can share replicas, even if renamed."""
    traits: DeploymentTraits
    checks_health: bool
    takes_http: bool
    """Whether it reads whole HTTP requests, through an ingress or as a Starlette `Request`, or
    takes no argument."""
    uses: tuple[str, ...]
    """The deployments that it has handles to."""


@dataclass(frozen=True)
class Entrypoint:
    """How an app is called."""

    handle: bytes
    """The pickled handle of the app's root."""
    style: HttpStyle | None
    """How the root takes an HTTP request. None if it cannot."""
    priority: float | None
    route_prefix: str | None
    needs_body: bool
    has_ingress: bool
    flow: tuple[tuple[str, str], ...]
    """The edges of a declared graph, from the deployment that gives a value to its consumer."""
    digest: str = ""
    """Of the app's code and options, by which the next `serve.run` knows the app as unchanged."""
    restarts: int = 0
    """How often the app was run again unchanged. It is part of its users' deployments' versions."""


@dataclass(frozen=True)
class AppSpec:
    name: str
    deployments: list[DeploymentSpec]
    """Each comes after those that it uses."""
    entrypoint: Entrypoint
    requires_prefix: bool
    """If not, and "/" is taken, the app's name is its prefix."""
    environment: Any = None


@dataclass(frozen=True)
class DeploymentTarget:
    """A deployment as its callers see it."""

    replicas: Mapping[int, ObjectRef]
    """The ready ones, by serial number."""
    nodes: Mapping[int, str]
    """The node of each ready replica."""
    max_ongoing_requests: int
    max_queued: int | None
    traits: DeploymentTraits
    autoscaled: bool
    in_service: bool
    """False until all of its app is ready."""
    closing: bool
    """It is being removed or replaced, so routers refuse new calls and send those they hold."""
    scaled_to_zero: bool
    problem: str | None
    """Why replicas keep failing to start. Calls then fail instead of waiting for one."""
    priority: float | None
    metadata: Metadata | None


@dataclass(frozen=True)
class RoutingTable:
    """What the controller publishes, and every router follows."""

    version: int = 0
    targets: Mapping[DeploymentKey, DeploymentTarget] = field(default_factory=dict)
    entrypoints: Mapping[str, Entrypoint] = field(default_factory=dict)
    status: Mapping[str, Any] = field(
        default_factory=lambda: {"deployments": [], "apps": [], "deaths": [], "problem": None}
    )
    living: frozenset[int] = frozenset()
    """The serial numbers of all replicas, whether starting, ready or stopping."""
