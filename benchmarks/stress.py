"""`python -m benchmarks.stress [SCALE ...]`: large task graphs, embedded and on four Ray nodes.

Each load runs at each scale, and then again while a node is killed. The embedded runtime has one
node, so there a worker is killed instead. Every result is checked.
"""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Timer

import headway
from benchmarks.isolation import bring_up_loopback, exec_isolated
from headway.testing import Cluster

SCALES = 1, 10
NODES = 4
KILL_AFTER = 0.4
"""When the kill comes, as a share of the time that the load took undisturbed."""
QUICK_FAILURE_DETECTION = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 3000,
    "health_check_failure_threshold": 3,
}
MODULUS = 1_000_003

Load = Callable[[float], None]
Kill = Callable[[], None]

increment = headway.remote(lambda number: number + 1)
mix = headway.remote(lambda salt, *numbers: (salt + sum(numbers)) % MODULUS)


def bursts(scale: float) -> None:
    size = int(10_000 * scale)
    for first in range(0, 10 * size, size):
        refs = [increment.remote(number) for number in range(first, first + size)]
        assert headway.get(refs) == list(range(first + 1, first + size + 1))


def chains(scale: float) -> None:
    ends = []
    for end in (starts := range(int(1000 * scale))):
        for _ in range(100):
            end = increment.remote(end)
        ends.append(end)
    assert headway.get(ends) == [start + 100 for start in starts]


def dependencies(scale: float) -> None:
    width = int(1000 * scale)

    def layers(step: Callable[..., object]) -> list[object]:
        layer = [step(index) for index in range(width)]
        for _ in range(10):
            ring = layer + layer[:100]
            layer = [step(index, *ring[index : index + 100]) for index in range(width)]
        return layer

    expected = layers(lambda salt, *numbers: (salt + sum(numbers)) % MODULUS)
    assert headway.get(layers(mix.remote)) == expected


def waits(scale: float) -> None:
    size, results = int(10_000 * scale), []
    pending = [increment.remote(number) for number in range(size)]
    while pending:
        ready, pending = headway.wait(pending, num_returns=min(len(pending), size // 100))
        results += headway.get(ready)
    assert sorted(results) == list(range(1, size + 1))


LOADS: dict[str, Load] = {
    "100,000 tasks in 10 bursts": bursts,
    "1,000 chains of 100": chains,
    "10 layers of 1,000 tasks, each with 100 inputs": dependencies,
    "`wait` over 10,000 refs, in 100 steps": waits,
}


@contextmanager
def embedded() -> Iterator[Callable[[], Kill]]:
    """Like `cluster`, it gives a function that mends the runtime and returns the next kill."""

    def prepare() -> Kill:
        pid = headway.get(headway.remote(lambda: os.getpid()).remote())
        return lambda: os.kill(pid, signal.SIGKILL)

    with headway.init():
        yield prepare


@contextmanager
def cluster() -> Iterator[Callable[[], Kill]]:
    def prepare() -> Kill:
        while len(nodes.list_all_nodes()) < NODES:
            nodes.add_node()
        nodes.wait_for_nodes()
        time.sleep(1)  # for the nodes to learn of each other
        nap = headway.remote(scheduling_strategy="SPREAD")(time.sleep)
        headway.get([nap.remote(0.2) for _ in range(4 * NODES)])  # which starts their workers
        return lambda: nodes.remove_node(nodes.worker_nodes[0], allow_graceful=False)

    with Cluster(True, {"_system_config": QUICK_FAILURE_DETECTION}) as nodes:
        headway.init(nodes.address)
        yield prepare


def seconds(load: Load, scale: float) -> float:
    started = time.perf_counter()
    load(scale)
    return time.perf_counter() - started


def measure(load: Load, scale: float, prepare: Callable[[], Kill]) -> tuple[float, float]:
    """The seconds that the load takes undisturbed, and with a kill."""
    kill = prepare()
    undisturbed = seconds(load, scale)
    (timer := Timer(KILL_AFTER * undisturbed, kill)).start()
    disturbed = seconds(load, scale)
    timer.join()
    return undisturbed, disturbed


def main(scales: list[float]) -> None:
    bring_up_loopback()
    headings = [f"{scale:g}x{killed}, s" for scale in scales for killed in ("", " with a kill")]
    print(f"| load | runtime | {' | '.join(headings)} |")
    print("| --- | --- |" + " ---: |" * len(headings))
    for name, runtime in (("embedded", embedded), (f"{NODES} Ray nodes", cluster)):
        with runtime() as prepare:
            for title, load in LOADS.items():
                times = [each for scale in scales for each in measure(load, scale, prepare)]
                print(f"| {title} | {name} | {' | '.join(f'{each:.1f}' for each in times)} |")


if __name__ == "__main__":
    if sys.argv[1:2] != ["--isolated"]:
        exec_isolated("benchmarks.stress", "--isolated", *sys.argv[1:])
    main(list(map(float, sys.argv[2:] or SCALES)))
