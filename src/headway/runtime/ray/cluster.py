"""A Ray cluster's nodes, load and history, and what is asked of its autoscaler."""

import asyncio
import pickle
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import ray
from ray.actor import ActorHandle

from headway.runtime.cluster import ClusterReport, NodeStatus, resized, usage_of
from headway.runtime.ray import cluster as autoscaler
from headway.runtime.ray import internals
from headway.runtime.ray.internals import ControlStore, NodeInfo, on_cluster
from headway.runtime.ray.remote_calls import call_actor, system_actor
from headway.scheduling.tasks.autoscaler_demand import AutoscalerDemand, Bundles
from headway.scheduling.tasks.resources import ResourceDemand

MAX_EVENTS = 100

_USER_REQUEST_KEY = b"headway-requested"
_PERIOD_SECONDS = 0.5
_RECHECK_SECONDS = 10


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

    @property
    def most_idle_cpus(self) -> float:
        return max((node.get("CPU", 0) for node in self.idle), default=0)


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


class DemandActor:
    """Shows held tasks to Ray's autoscaler, which sees only the work inside Ray. Ray keeps one
    resource request for the whole cluster, so this merges all processes' with the users' own."""

    def __init__(self) -> None:
        self._demand = AutoscalerDemand()
        self._last_request: Bundles | None = None
        self._changed = asyncio.Event()
        self._changed.set()  # after a restart, Ray still has the request from before it
        self._task = asyncio.ensure_future(self._run())

    async def hold(self, submitter: str, bundles: Bundles) -> None:
        self._demand.hold(submitter, bundles, time.monotonic())
        self._changed.set()

    async def user_request_changed(self) -> None:
        self._changed.set()

    async def _run(self) -> None:
        while await self._changed.wait():
            with suppress(ray.exceptions.RayError):  # the head did not answer, so try again
                self._update()
                if not self._demand.is_holding:
                    self._changed.clear()
            await asyncio.sleep(_PERIOD_SECONDS)

    def _update(self) -> None:
        load, now = ControlStore().load(), time.monotonic()
        if load.refused and load.refused == self._last_request:
            self._demand.refused(load.refused, now)
        total = Counter[str]()
        for amounts in load.total.values():
            total.update(amounts)
        request = self._demand.request(user_request(), total, now)
        if request != self._last_request:
            _request_resources(request)
            self._last_request = request


def publish_held(submitter: str, bundles: Bundles) -> None:
    """Reports what a process's tasks need. A report expires, so repeat it while it is true."""
    if actor := _demand_actor(submitter, time.monotonic() // _RECHECK_SECONDS):
        call_actor(actor, DemandActor.hold, submitter, bundles)


def set_user_request(bundles: Bundles) -> None:
    """Implements `request_resources`. Call it through `on_cluster`."""
    store = ControlStore()
    store.write(_USER_REQUEST_KEY, pickle.dumps(bundles))
    if store.has_autoscaler():
        ray.get(call_actor(system_actor(DemandActor, "demand"), DemandActor.user_request_changed))
    else:  # no held tasks are published, and an autoscaler that starts later will find the request
        _request_resources(bundles)


def user_request() -> Bundles:
    pickled = ControlStore().read(_USER_REQUEST_KEY)
    return Bundles(pickle.loads(pickled) if pickled else ())


@lru_cache(maxsize=1)
def _demand_actor(submitter: str, period: float) -> ActorHandle[DemandActor] | None:
    """None without an autoscaler. The arguments are only the cache's key: a submitter belongs to
    one cluster, but an autoscaler shows itself only some time after it starts."""
    return system_actor(DemandActor, "demand") if on_cluster(_has_autoscaler) else None


def _has_autoscaler() -> bool:
    return ControlStore().has_autoscaler()


def _request_resources(bundles: Bundles) -> None:
    from ray.autoscaler import sdk  # slow to import, and every worker imports this module

    sdk.request_resources(bundles=[shape.amounts() for shape in bundles.elements()])
