"""Shows held tasks to Ray's autoscaler, which sees only the work inside Ray."""

import asyncio
import pickle
import time
from collections import Counter
from contextlib import suppress
from functools import lru_cache

import ray
from ray.actor import ActorHandle

from headway.runtime.ray.internals import ControlStore, on_cluster
from headway.runtime.ray.remote_calls import call_actor, system_actor
from headway.scheduling.tasks.autoscaler_demand import AutoscalerDemand, Bundles

_USER_REQUEST_KEY = b"headway-requested"
_PERIOD_SECONDS = 0.5
_RECHECK_SECONDS = 10


class DemandActor:
    """Ray keeps one resource request for the whole cluster. This actor makes that request, from all
    processes' held tasks and the users' own request."""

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
