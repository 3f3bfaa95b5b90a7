"""A runtime's nodes and their load, in the form that both backends report."""

from collections.abc import Mapping
from typing import Any, Protocol, TypedDict

from headway.scheduling.tasks.autoscaler_demand import Bundles

LOOPBACK = "127.0.0.1"
HEAD_RESOURCE = "node:__internal_head__"
"""Only the head has it. Ray programs ask for it by name, so the embedded node has it too."""

Usage = dict[str, tuple[float, float]]
"""For each resource, the amount in use and the total."""


class NodeStatus(TypedDict):
    id: str
    address: str
    hostname: str
    is_head: bool
    usage: Usage


class PendingDemand(TypedDict):
    resources: dict[str, float]
    count: int


class ClusterStatus(TypedDict):
    usage: Usage
    nodes: list[NodeStatus]
    """Only the living nodes."""
    pending_demand: list[PendingDemand]
    resource_requests: list[dict[str, float]]
    pending_placement_groups: list[dict[str, Any]]
    events: list[str]
    """The oldest first."""


class ClusterReport(TypedDict):
    """The part of `ClusterStatus` that each backend reads in its own way."""

    nodes: list[NodeStatus]
    pending: Bundles
    requested: Bundles
    events: list[str]


class ClusterView(Protocol):
    """A backend's view of its cluster. An embedded runtime is one node, with no autoscaler."""

    def nodes(self) -> list[dict[str, Any]]: ...

    def system_config(self) -> dict[str, Any]: ...

    def request(self, bundles: Bundles) -> None:
        """Replaces the users' standing request to the autoscaler."""

    def report(self) -> ClusterReport: ...


def usage_of(total: Mapping[str, float], available: Mapping[str, float]) -> Usage:
    return {name: (round(n - available.get(name, 0), 4), n) for name, n in sorted(total.items())}


def resized(total: Mapping[str, float]) -> str:
    """The event for a change in the cluster's size, worded as Ray's autoscaler words it."""
    gpus = f", {total['GPU']:g} GPUs" if total.get("GPU") else ""
    return f"Resized to {total.get('CPU', 0):g} CPUs{gpus}"
