"""Reads a Ray cluster's nodes, load and history, for users and for the dispatcher."""

import secrets
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import ray

from headway.runtime.cluster import ClusterReport, NodeStatus, resized, usage_of
from headway.runtime.ray import autoscaler, internals
from headway.runtime.ray.internals import ControlStore, NodeInfo, on_cluster
from headway.scheduling.tasks.autoscaler_demand import Bundles
from headway.scheduling.tasks.resources import ResourceDemand

MAX_EVENTS = 100


class RayCluster:
    """Implements `ClusterView`."""

    def __init__(self, held: Callable[[], Mapping[ResourceDemand, int]]) -> None:
        """`held` counts this process's tasks that have not been submitted to Ray yet."""
        self._held = held

    @staticmethod
    def nodes() -> list[dict[str, Any]]:
        return list(ray.nodes())  # type: ignore[no-untyped-call]

    def system_config(self) -> dict[str, Any]:
        return on_cluster(internals.system_config)

    def request(self, bundles: Bundles) -> None:
        on_cluster(autoscaler.set_user_request, bundles)

    def report(self) -> ClusterReport:
        report = on_cluster(_report)
        report["pending"].update(self._held())
        del report["pending"][ResourceDemand()]  # work that waits only for its placement group
        return report


def _report() -> ClusterReport:
    store = ControlStore()
    load, nodes = store.load(), store.nodes()
    living = [
        NodeStatus(
            id=node.id,
            address=node.address,
            hostname=node.hostname,
            is_head=node.is_head,
            usage=usage_of(internals.user_resources(load.total[node.id]), load.available[node.id]),
        )
        for node in sorted(nodes, key=lambda node: node.joined)
        if node.id in load.total
    ]
    requested = autoscaler.user_request()
    return ClusterReport(
        nodes=living, pending=load.pending, requested=requested, events=history(nodes)
    )


def history(nodes: list[NodeInfo]) -> list[str]:
    """Rebuilds the cluster's events from its nodes, since Ray's event log needs its dashboard."""
    changes = [(node.joined, +1, node) for node in nodes]
    changes += [(node.left, -1, node) for node in nodes if node.left is not None]
    events, total = [], Counter[str]()
    for _, sign, node in sorted(changes):
        before = resized(total)
        total.update({name: sign * amount for name, amount in node.resources.items()})
        events.append(f"Node {node.id} at {node.address} {'joined' if sign > 0 else 'left'}")
        if resized(total) != before:
            events.append(resized(total))
    return events[-MAX_EVENTS:]


class ClusterCapacity(NamedTuple):
    nodes: list[dict[str, float]]
    idle: list[dict[str, float]]


def read_capacity() -> ClusterCapacity:
    nodes = [node["Resources"] for node in RayCluster.nodes() if node["Alive"]]
    return ClusterCapacity(nodes, internals.idle_resources())


class CapacityPoller:
    """Reads the cluster's capacity on a thread, since the head may be slow to answer."""

    def __init__(self) -> None:
        self._submitter = secrets.token_hex(8)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="headway-capacity")
        self._closed = False

    def poll(self, wanted: Bundles, callback: Callable[[ClusterCapacity | None], None]) -> None:
        """Also tells the autoscaler what is `wanted`. Calls back with None if the head failed."""

        def run() -> None:
            capacity = None
            with suppress(Exception):  # Ray's failures here have no common class
                if not self._closed:
                    capacity = read_capacity()
                    autoscaler.publish_held(self._submitter, wanted)
            callback(capacity)

        with suppress(RuntimeError):  # the interpreter is ending
            self._thread.submit(run)

    def close(self) -> None:
        """Call it before Ray shuts down: a later call into Ray would start a new cluster."""
        self._closed = True
        self._thread.shutdown()
