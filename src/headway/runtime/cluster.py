"""What a runtime knows of its nodes, and what is asked of its autoscaler."""

from collections.abc import Mapping
from typing import Any, Protocol, TypedDict

from headway.scheduling.tasks.autoscaler_demand import Bundles

LOOPBACK = "127.0.0.1"

Usage = dict[str, tuple[float, float]]
"""By resource, what is used and what there is."""


class NodeStatus(TypedDict):
    id: str
    address: str
    hostname: str
    is_head: bool
    usage: Usage


class Pending(TypedDict):
    resources: dict[str, float]
    count: int


class ClusterStatus(TypedDict):
    usage: Usage
    nodes: list[NodeStatus]
    """The living ones."""
    pending_demand: list[Pending]
    resource_requests: list[dict[str, float]]
    pending_placement_groups: list[dict[str, Any]]
    events: list[str]
    """The oldest first."""


class ClusterReport(TypedDict):
    """What each backend finds out for itself."""

    nodes: list[NodeStatus]
    pending: Bundles
    requested: Bundles
    events: list[str]


class ClusterView(Protocol):
    """An embedded runtime is a cluster of one node, with no autoscaler."""

    def nodes(self) -> list[dict[str, Any]]: ...

    def system_config(self) -> dict[str, Any]: ...

    def request(self, bundles: Bundles) -> None:
        """Replaces the last request."""

    def report(self) -> ClusterReport: ...


def usage_of(total: Mapping[str, float], available: Mapping[str, float]) -> Usage:
    return {name: (round(n - available.get(name, 0), 4), n) for name, n in sorted(total.items())}


def resized(total: Mapping[str, float]) -> str:
    """The event, in the words of Ray's autoscaler."""
    gpus = f", {total['GPU']:g} GPUs" if total.get("GPU") else ""
    return f"Resized to {total.get('CPU', 0):g} CPUs{gpus}"
