"""One system at one degree, in a fresh process: `python -m benchmarks.fan_out_loads TRIAL`.

Takes a `FanOutTrial` as JSON, and prints its figures as JSON. Every answer is checked.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from enum import StrEnum
from typing import Any

import cloudpickle
import uvloop
from pydantic import BaseModel

from benchmarks import fan_out_apps as apps
from benchmarks.isolation import bring_up_loopback, exec_isolated
from benchmarks.ray_nodes import HEAD, OTHER, ray_nodes
from headway.bench.load import ClosedLoop, measure
from headway.device.machine import usable_cores

APP = "fan-out"
RAY_SETTINGS = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_enable_metrics_collection": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class System(StrEnum):
    DRIVER = "driver"
    GRAPH = "graph"
    RAY = "ray"


class FanOutTrial(BaseModel):
    system: System
    degree: int
    startup_delay: float
    compute_delay: float
    payload_size: int
    load: ClosedLoop
    address: str | None
    ray_nodes: int = 0


class FanOutResult(BaseModel):
    latency_ms: float
    """The median, with one client."""
    requests_per_second: float
    start_seconds: float
    """From importing the system to the first answer."""


@contextmanager
def headway_serve(address: str | None) -> Iterator[Any]:
    import headway
    from headway import serve

    # A runtime that was joined may not have this repository to import from.
    cloudpickle.register_pickle_by_value(apps)
    with headway.init(address=address):
        try:
            yield serve
        finally:
            serve.delete(APP)


@contextmanager
def ray_serve(address: str | None) -> Iterator[Any]:
    import ray
    from ray import serve

    with ray.init(address=address or "local", include_dashboard=False, log_to_driver=False):
        serve.start(proxy_location="Disabled")
        yield serve


def run(trial: FanOutTrial) -> FanOutResult:
    if trial.system is System.RAY:
        os.environ.update(RAY_SETTINGS)  # Ray reads them on import
    with ExitStack() as stack:
        address, near, far = trial.address if trial.system is not System.RAY else None, {}, {}
        if trial.ray_nodes:
            address = stack.enter_context(ray_nodes(trial.ray_nodes, usable_cores()))
            near, far = HEAD, OTHER
        started = time.perf_counter()
        serve = stack.enter_context(
            (ray_serve if trial.system is System.RAY else headway_serve)(address)
        )
        nodes = apps.bind_nodes(serve, trial.degree, trial.startup_delay, trial.compute_delay, far)
        bind = apps.bind_graph if trial.system is System.GRAPH else apps.bind_driver
        handle = serve.run(bind(serve, nodes, near), name=APP, route_prefix=None)
        return uvloop.run(drive(handle, trial, started))


async def drive(handle: Any, trial: FanOutTrial, started: float) -> FanOutResult:
    payload = bytes(trial.payload_size)

    async def call(number: int) -> None:
        request = number, payload
        answer, expected = await handle.remote(request), apps.expected(request, trial.degree)
        if answer != expected:
            raise AssertionError(f"request {number} should give {expected}; got {answer!r}")

    await call(0)
    start_seconds = time.perf_counter() - started
    alone = await measure(call, replace(trial.load, clients=1))
    together = await measure(call, trial.load)
    return FanOutResult(
        latency_ms=alone.latency_ms.p50,
        requests_per_second=together.requests_per_second,
        start_seconds=start_seconds,
    )


def main(spec: str, *flags: str) -> None:
    trial = FanOutTrial.model_validate_json(spec)
    # Ray's head calls cloud metadata addresses, so it gets a network with only loopback.
    # Headway keeps the machine's, where `--address` is.
    if trial.system is System.RAY or trial.ray_nodes:
        if "--isolated" not in flags:
            exec_isolated("benchmarks.fan_out_loads", spec, "--isolated")
        bring_up_loopback()
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    print(run(trial).model_dump_json())


if __name__ == "__main__":
    main(*sys.argv[1:])
