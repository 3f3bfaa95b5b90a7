"""`python -m benchmarks.stages`: a model in two stages, against the same model unsplit."""

import asyncio
import os
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from itertools import count
from statistics import median
from typing import Annotated, Any

import httpx
import psutil
import typer
import uvloop

from benchmarks.launches import NO_DRAFTS, headway
from benchmarks.locations import MODEL, SCRATCH
from benchmarks.process import serving
from headway.bench import workloads
from headway.bench.client import BenchClient, RequestShape

Workload = Callable[[workloads.Complete], Awaitable[float]]

_ports = count(8200)


def main(repeats: Annotated[int, typer.Option(min=1, help="Runs of each load.")] = 3) -> None:
    """Each pair of servers takes turns at a load, so that the machine's drift touches both."""
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with _server() as whole, _server("--stages=2") as split:
        for stage in _stages(split):
            resident = psutil.Process(stage["replicas"][0]["pid"]).memory_info().rss
            print(f"layers {stage['layers']}: {resident / 1e6:.0f} MB resident")
        _compare("one stream", workloads.one_stream, whole, split, 3 * repeats)
        _compare("16 streams", workloads.sixteen_streams, whole, split, repeats)
        _contend("shared cores", split)
        for index in range(2):
            _kill_under_a_stream(split, index)
    first, second = sorted(os.sched_getaffinity(0))[:2]
    pinned = f"--device=cpu:{first},cpu:{second}"
    with _server(f"--device=cpu:{first}") as whole, _server("--stages=2", pinned) as split:
        _compare("64 streams, a core each", _many_streams, whole, split, max(1, repeats - 1))
        _contend("a core each", split)
        with _server(f"--device=cpu:{second}") as other:
            _ceiling(whole, other)


@contextmanager
def _server(*flags: str) -> Iterator[str]:
    port = next(_ports)
    with serving(headway(MODEL, NO_DRAFTS, *flags), port, SCRATCH / f"stages-{port}.log") as server:
        uvloop.run(workloads.warm_up(BenchClient(server.url).complete))
        yield server.url


def _compare(title: str, load: Workload, whole: str, split: str, repeats: int) -> None:
    clients = BenchClient(whole), BenchClient(split)
    runs = [[uvloop.run(load(client.complete)) for client in clients] for _ in range(repeats)]
    rates = [median(each) for each in zip(*runs, strict=True)]
    ratio = median(parts / one for one, parts in runs)
    print(f"{title}: {rates[1]:.1f} tokens/s against {rates[0]:.1f}, {ratio:.2f}x")


async def _many_streams(complete: workloads.Complete) -> float:
    request, streams = RequestShape(prompt_tokens=32, output_tokens=64), 64
    started = time.perf_counter()
    await asyncio.gather(*map(complete, [request] * streams))
    return streams * request.output_tokens / (time.perf_counter() - started)


def _ceiling(*urls: str) -> None:
    """What a second core adds when nothing is split: the two share caches and memory."""

    async def together() -> float:
        return sum(
            await asyncio.gather(*(_many_streams(BenchClient(url).complete) for url in urls))
        )

    alone = uvloop.run(_many_streams(BenchClient(urls[0]).complete))
    print(f"two whole models, a core each: {uvloop.run(together()) / alone:.2f}x")


def _contend(title: str, url: str) -> None:
    run = uvloop.run(workloads.urgent_beside_bulk(BenchClient(url).complete))
    print(
        f"urgent beside bulk, {title}: {run.slowdown:.2f}x, first token "
        f"{run.first_token_slowdown:.2f}x, {run.bulk_kept:.0%} of bulk kept"
    )


def _kill_under_a_stream(url: str, index: int) -> None:
    def replica() -> Any:
        return next(iter(_stages(url)[index]["replicas"]), {})

    def replace(pid: int) -> float:
        os.kill(pid, signal.SIGKILL)
        killed = time.perf_counter()
        while (now := replica()).get("pid") == pid or now.get("state") != "ready":
            time.sleep(0.05)
        return time.perf_counter() - killed

    body = {"prompt": "The tide", "max_tokens": 64, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=None) as reply:
        times, start = [], 0.0
        for _ in filter(None, reply.iter_lines()):
            times.append(time.perf_counter())
            if len(times) == 16:
                start = replace(replica()["pid"])
    # A chunk or two may have been on their way, so the gap is counted to the fifth.
    print(
        f"stage {index} killed: {times[20] - times[15]:.2f} s gap, {start:.2f} s to start another"
    )


def _stages(url: str) -> list[Any]:
    return [each for each in httpx.get(f"{url}/status").json()["deployments"] if "layers" in each]


if __name__ == "__main__":
    typer.run(main)
