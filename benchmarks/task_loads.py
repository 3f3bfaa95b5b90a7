"""The task workloads, in a fresh process: `python -m benchmarks.task_loads NAME CPUS`.

Prints its figures as JSON. Every result is checked.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any

from benchmarks.ray_nodes import OTHER, ray_nodes

REPEATS = 3


def identity(value: Any) -> Any:
    return value


class Counter:
    count = 0

    def add(self) -> int:
        self.count += 1
        return self.count


class AsyncCounter(Counter):
    async def add(self) -> int:
        return super().add()


def rate(count: int, run: Callable[[int], list[int]]) -> float:
    """`run` must give `count` successive numbers. The first run warms up."""
    rates = []
    for _ in range(1 + REPEATS):
        started = time.perf_counter()
        results = run(count)
        rates.append(count / (time.perf_counter() - started))
        assert results == list(range(results[0], results[0] + count))
    return median(rates[1:])


def measure(name: str, cpus: int) -> dict[str, float]:
    started = time.perf_counter()
    runtime = importlib.import_module(name.removesuffix("-on-ray"))
    backend = {"backend": "ray"} if name.endswith("-on-ray") else {}
    runtime.init(num_cpus=cpus, include_dashboard=False, **backend)
    get, echo = runtime.get, runtime.remote(lambda value: value)
    assert get(echo.remote(1)) == 1
    figures = {"first result, ms": (time.perf_counter() - started) * 1e3}

    def chain(count: int) -> list[int]:
        refs = [step.remote(0)]
        for _ in range(count - 1):
            refs.append(step.remote(refs[-1]))
        return list(get(refs))

    step, counter = runtime.remote(lambda n: n + 1), runtime.remote(Counter).remote()
    figures |= {
        "tasks one at a time, /s": rate(1000, lambda n: [get(echo.remote(i)) for i in range(n)]),
        "tasks in a burst, /s": rate(2000, lambda n: get([echo.remote(i) for i in range(n)])),
        "tasks in a chain, /s": rate(1000, chain),
        "actor calls one at a time, /s": rate(
            1000, lambda n: [get(counter.add.remote()) for _ in range(n)]
        ),
        "actor calls in a burst, /s": rate(
            5000, lambda n: get([counter.add.remote() for _ in range(n)])
        ),
        "100 MB array to a task, ms": array_milliseconds(runtime),
    }
    # Ray has no priorities.
    bulk = {"priority": "bulk"} if name != "ray" else {}
    nap = runtime.remote(lambda: time.sleep(0.02)).options(**bulk)
    figures["urgent behind 300 bulk, ms"] = urgent_milliseconds(get, echo, nap, 300)
    # Ray keeps a queue for each function, so there it matters whether both are the same.
    either = runtime.remote(lambda value=0: value or time.sleep(0.02))
    figures["the same, of one function, ms"] = urgent_milliseconds(
        get, either, either.options(**bulk), 300
    )
    spin = runtime.remote(lambda: spin_for(2)).options(**bulk)
    figures["urgent beside long bulk, ms"] = urgent_milliseconds(get, echo, spin, cpus)
    runtime.shutdown()
    return figures if name == "headway" else figures | measure_across_nodes(runtime, cpus)


def measure_across_nodes(runtime: Any, cpus: int) -> dict[str, float]:
    """The program is on one node, and its work on another."""
    with ray_nodes(2, cpus) as address:
        runtime.init(address)
        get, echo = runtime.get, runtime.remote(lambda value: value)
        counter = runtime.remote(num_cpus=0, resources=OTHER)(Counter).remote()
        waiter = runtime.remote(num_cpus=0, resources=OTHER)(AsyncCounter).remote()
        figures = {
            f"{title} on another node, /s": rate(
                1000, lambda n, call=call: [get(call(i)) for i in range(n)]
            )
            for title, call in {
                "tasks one at a time": echo.remote,
                "actor calls one at a time": lambda _: counter.add.remote(),
                "the same, to an async actor": lambda _: waiter.add.remote(),
            }.items()
        }
        runtime.shutdown()
    return figures


def spin_for(seconds: float) -> None:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


def urgent_milliseconds(get: Any, urgent: Any, bulk: Any, count: int) -> float:
    times = []
    for _ in range(REPEATS):
        backlog = [bulk.remote() for _ in range(count)]
        time.sleep(0.3)
        started = time.perf_counter()
        assert get(urgent.remote(1)) == 1
        times.append(time.perf_counter() - started)
        get(backlog)
    return median(times) * 1e3


def array_milliseconds(runtime: Any) -> float:
    import numpy as np

    array, last, times = np.arange(12_500_000), runtime.remote(lambda a: int(a[-1])), []
    for _ in range(9):
        started = time.perf_counter()
        assert runtime.get(last.remote(array)) == len(array) - 1
        times.append(time.perf_counter() - started)
    return median(times) * 1e3


def measure_scale(cpus: int) -> dict[str, float]:
    """Headway alone: a long queue, a long life, and rest."""
    import psutil

    import headway

    headway.init(num_cpus=cpus)
    me, echo = psutil.Process(), headway.remote(lambda value: value)

    def memory() -> int:
        return sum(each.memory_full_info().uss for each in [me, *me.children(recursive=True)])

    def cpu_seconds(family: list[psutil.Process]) -> float:
        return sum(sum(each.cpu_times()[:2]) for each in family)

    def run(count: int) -> None:
        for _ in range(count // 1000):
            assert headway.get([echo.remote(n) for n in range(1000)]) == list(range(1000))

    figures = {}
    run(100_000)
    before = memory()
    run(1_000_000)
    figures["growth over 1,000,000 finished tasks, MB"] = (memory() - before) / 1e6
    for count in (10_000, 100_000):
        blocker = headway.remote(time.sleep).options(num_cpus=cpus).remote(3600)
        before, started = memory(), time.perf_counter()
        refs = [echo.remote(n) for n in range(count)]
        seconds = time.perf_counter() - started
        figures[f"{count:,} queued, bytes a task"] = (memory() - before) / count
        started = time.perf_counter()
        headway.cancel(blocker, force=True)
        assert headway.get(refs) == list(range(count))
        figures[f"{count:,} queued, µs a task"] = (
            (seconds + time.perf_counter() - started) / count * 1e6
        )
    family = [me, *me.children(recursive=True)]
    time.sleep(1)
    used = cpu_seconds(family)
    time.sleep(5)
    figures["CPU at rest, %"] = (cpu_seconds(family) - used) / 5 * 100
    return figures


def measure_pool(cpus: int) -> dict[str, float]:
    with ProcessPoolExecutor(cpus) as pool:

        def burst(count: int) -> list[int]:
            return [each.result() for each in [pool.submit(identity, i) for i in range(count)]]

        return {
            "tasks one at a time, /s": rate(
                1000, lambda n: [pool.submit(identity, i).result() for i in range(n)]
            ),
            "tasks in a burst, /s": rate(2000, burst),
        }


if __name__ == "__main__":
    name, cpus = sys.argv[1], int(sys.argv[2])
    others = {"pool": measure_pool, "scale": measure_scale}
    print(json.dumps(others[name](cpus) if name in others else measure(name, cpus)))
