"""What passes between a deploying program, the controller and the callers of deployments."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from headway.deployments.options import DeploymentOptions
from headway.runtime.refs import ObjectRef
from headway.scheduling.tokens.split import StagePlan

HttpStyle = Literal["asgi", "json", "json-stream"]


class DeploymentKey(NamedTuple):
    app: str
    deployment: str
    identity: str = ""
    """Without one, it names whichever version has the name now. A graph's steps have one, since
    a graph must not mix the nodes of two versions."""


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
    """Equal for specs that can share replicas, whatever numbers their names have been given."""
    is_model: bool
    checks_health: bool
    takes_http: bool
    """Whether it reads whole HTTP requests, through an ingress or as a Starlette `Request`."""
    uses: tuple[str, ...]
    """The deployments that it has handles to."""


@dataclass(frozen=True)
class Entrypoint:
    """How an app is called."""

    handle: bytes
    """Pickled."""
    style: HttpStyle | None
    """What its root makes of an HTTP request, if anything."""
    priority: float | None
    route_prefix: str | None
    needs_body: bool
    flow: tuple[tuple[str, str], ...]
    """In a declared graph, each pair of deployments of which the second takes the first's value."""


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
    """Where each of them is."""
    window: int
    max_queued: int | None
    is_model: bool
    autoscaled: bool
    in_service: bool
    """False until all of its app is ready."""
    closing: bool
    """It takes only the calls that were made before their callers heard of this."""
    asleep: bool
    """Scaled to zero: a call will wake it."""
    problem: str | None
    """Why calls should not wait for a replica."""
    priority: float | None
    card: Mapping[str, Any] | None
    """What a model says of itself."""
    stage: StagePlan | None


@dataclass(frozen=True)
class RoutingTable:
    version: int = 0
    targets: Mapping[DeploymentKey, DeploymentTarget] = field(default_factory=dict)
    entrypoints: Mapping[str, Entrypoint] = field(default_factory=dict)
    status: Mapping[str, Any] = field(
        default_factory=lambda: {"deployments": [], "apps": [], "deaths": [], "problem": None}
    )
    living: frozenset[int] = frozenset()
    """The serial numbers of all replicas, whether starting, ready or stopping."""
