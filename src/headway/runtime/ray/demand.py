"""Shows held tasks to Ray's autoscaler, which sees only what is inside Ray.

Ray keeps one request for the whole cluster, so one actor merges those of all programs.
"""

import asyncio
import pickle
import time
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from typing import Any

import ray

from headway.runtime.ray.internals import Head, on_cluster
from headway.runtime.ray.promises import system_actor
from headway.scheduling.tasks.autoscaler_demand import AutoscalerDemand, Bundles
from headway.scheduling.tasks.resources import ResourceDemand

_REQUESTED = b"headway-requested"
_PERIOD_SECONDS = 0.5
_RECHECK_SECONDS = 10


class Merger:
    def __init__(self) -> None:
        self._wanted = AutoscalerDemand()
        self._asked: Bundles | None = None
        self._stirred = asyncio.Event()
        self._stirred.set()  # after a restart, Ray still has the last life's request
        self._task = asyncio.ensure_future(self._run())

    async def hold(self, holder: str, bundles: Bundles) -> None:
        self._wanted.hold(holder, bundles, time.monotonic())
        self._stirred.set()

    async def stir(self) -> None:
        """The users' request has changed."""
        self._stirred.set()

    async def _run(self) -> None:
        while await self._stirred.wait():
            with suppress(ray.exceptions.RayError):  # the head did not answer, so try again
                self._ask()
                if not self._wanted.is_holding:
                    self._stirred.clear()
            await asyncio.sleep(_PERIOD_SECONDS)

    def _ask(self) -> None:
        load, now = Head().load(), time.monotonic()
        if load.refused and load.refused == self._asked:
            self._wanted.refused(load.refused, now)
        total = Counter[str]()
        for amounts in load.total.values():
            total.update(amounts)
        request = self._wanted.request(requested(), total, now)
        if request != self._asked:
            _ask_ray(request)
            self._asked = request


def publish_held(holder: str, bundles: list[tuple[dict[str, float], int]]) -> None:
    """Must be repeated while it is true, since it expires."""
    if merger := _merger_for(holder, time.monotonic() // _RECHECK_SECONDS):
        held = Bundles({ResourceDemand.named(amounts): count for amounts, count in bundles})
        merger.hold.remote(holder, held)


def request(bundles: Bundles) -> None:
    """For users. It needs a process on the cluster."""
    head = Head()
    head.write(_REQUESTED, pickle.dumps(bundles))
    if head.has_autoscaler():
        ray.get(system_actor(Merger, "demand").stir.remote())
    else:  # nothing else is asked, and an autoscaler that starts later will find it
        _ask_ray(bundles)


def requested() -> Bundles:
    pickled = Head().read(_REQUESTED)
    return Bundles(pickle.loads(pickled) if pickled else ())


@lru_cache(maxsize=1)
def _merger_for(holder: str, period: float) -> Any:
    """A holder belongs to one cluster, but an autoscaler shows only some time after its start."""
    return system_actor(Merger, "demand") if on_cluster(_has_autoscaler) else None


def _has_autoscaler() -> bool:
    return Head().has_autoscaler()


def _ask_ray(bundles: Bundles) -> None:
    from ray.autoscaler import sdk  # slow to import, and every worker has this module

    sdk.request_resources(bundles=[shape.amounts() for shape in bundles.elements()])
