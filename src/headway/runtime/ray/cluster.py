"""A Ray cluster's nodes, load and history."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import ray

from headway.runtime.cluster import ClusterReport, NodeStatus, resized, usage_of
from headway.runtime.ray import demand, internals
from headway.runtime.ray.internals import Head, Member, on_cluster, plain
from headway.scheduling.tasks.autoscaler_demand import Bundles
from headway.scheduling.tasks.resources import ResourceDemand

MOST_EVENTS = 100


class RayCluster:
    """Implements `Cluster`."""

    def __init__(self, held: Callable[[], Mapping[ResourceDemand, int]]) -> None:
        """`held` counts this process's tasks that Ray has not been given yet."""
        self._held = held

    def nodes(self) -> list[dict[str, Any]]:
        return list(ray.nodes())  # type: ignore[no-untyped-call]

    def system_config(self) -> dict[str, Any]:
        return on_cluster(internals.system_config)

    def request(self, bundles: Bundles) -> None:
        on_cluster(demand.request, bundles)

    def report(self) -> ClusterReport:
        report = on_cluster(_report)
        report["pending"].update(self._held())
        del report["pending"][ResourceDemand()]  # what waits only for a placement group
        return report


def history(members: list[Member]) -> list[str]:
    """Ray's own log of events needs its dashboard."""
    changes = [(member.joined, +1, member) for member in members]
    changes += [(member.left, -1, member) for member in members if member.left is not None]
    events, total = [], Counter[str]()
    for _, sign, member in sorted(changes):
        before = resized(total)
        total.update({name: sign * amount for name, amount in member.resources.items()})
        events.append(f"Node {member.id} at {member.address} {'joined' if sign > 0 else 'left'}")
        if resized(total) != before:
            events.append(resized(total))
    return events[-MOST_EVENTS:]


def _report() -> ClusterReport:
    head = Head()
    load, members = head.load(), head.members()
    nodes = [
        NodeStatus(
            id=member.id,
            address=member.address,
            hostname=member.hostname,
            is_head=member.is_head,
            usage=usage_of(plain(load.total[member.id]), load.available[member.id]),
        )
        for member in sorted(members, key=lambda member: member.joined)
        if member.id in load.total
    ]
    return ClusterReport(
        nodes=nodes, pending=load.pending, requested=demand.requested(), events=history(members)
    )
