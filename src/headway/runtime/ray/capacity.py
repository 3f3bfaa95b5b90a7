"""Asks Ray what the cluster has, on a thread, since the head may be slow to answer."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import ray

from headway.runtime.ray.demand import publish_held
from headway.runtime.ray.internals import idle_resources

Amounts = dict[str, float]


class Capacity(NamedTuple):
    nodes: list[Amounts]
    idle: list[Amounts]


def read_capacity() -> Capacity:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    return Capacity(nodes, idle_resources())


class Surveyor:
    def __init__(self, holder: str) -> None:
        self._holder = holder
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="headway-capacity")
        self._closed = False

    def survey(
        self, wanted: list[tuple[Amounts, int]], found: Callable[[Capacity | None], None]
    ) -> None:
        """Also tells the autoscaler what is `wanted`. Gives None if the head did not answer."""

        def run() -> None:
            capacity = None
            with suppress(Exception):  # Ray's failures here have no common class
                if not self._closed:
                    capacity = read_capacity()
                    publish_held(self._holder, wanted)
            found(capacity)

        with suppress(RuntimeError):  # the interpreter is ending
            self._thread.submit(run)

    def close(self) -> None:
        """Ray must not be called once it has been shut down, or it would start afresh."""
        self._closed = True
        self._thread.shutdown()
