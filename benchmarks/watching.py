"""`python -m benchmarks.watching`: what scraping and an open dashboard cost a busy server."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from statistics import geometric_mean, stdev
from typing import Annotated

import httpx
import typer
import uvloop

from benchmarks.launches import NO_DRAFTS, headway
from benchmarks.locations import MODEL, SCRATCH
from benchmarks.process import serving
from headway.bench import workloads
from headway.bench.client import BenchClient, RequestShape, exchange

Load = Callable[[], Awaitable[object]]

SHORT = RequestShape(prompt_tokens=8, output_tokens=32)
SCRAPE_SECONDS, DASHBOARD_SECONDS = 5, 1
"""Prometheus's default is 60 s. The dashboard's is the page's own."""


def main(repeats: Annotated[int, typer.Option(min=2, help="Pairs of runs.")] = 30) -> None:
    """The runs are short and many, since the effect is smaller than the machine's drift."""
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with serving(headway(MODEL, NO_DRAFTS), 8600, SCRATCH / "watching.log") as server:
        uvloop.run(_measure(server.url, repeats))


async def _measure(url: str, repeats: int) -> None:
    complete = BenchClient(url).complete
    await workloads.warm_up(complete)
    loads: dict[str, Load] = {
        "one stream": lambda: complete(workloads.CHAT),
        "16 streams": lambda: asyncio.gather(*map(complete, [SHORT] * 16)),
    }
    watched = asyncio.Event()
    async with asyncio.TaskGroup() as group:
        watchers = [
            group.create_task(_watch(httpx.URL(url + path), period, watched))
            for path, period in (
                ("/metrics", SCRAPE_SECONDS),
                (f"/dashboard/data?seconds={2 * DASHBOARD_SECONDS}", DASHBOARD_SECONDS),
            )
        ]
        for title, load in loads.items():
            ratios = [await _share_kept(load, watched, first=n % 2 == 0) for n in range(repeats)]
            error = stdev(ratios) / repeats**0.5
            print(f"{title}: {geometric_mean(ratios):.1%} of its speed, standard error {error:.1%}")
        for watcher in watchers:
            watcher.cancel()


async def _share_kept(load: Load, watched: asyncio.Event, *, first: bool) -> float:
    """`first` says whether the watched run comes first."""
    seconds = {}
    for is_watched in (first, not first):
        if is_watched:
            watched.set()
        started = time.perf_counter()
        await load()
        seconds[is_watched] = time.perf_counter() - started
        watched.clear()
    return seconds[False] / seconds[True]


async def _watch(url: httpx.URL, period: float, watched: asyncio.Event) -> None:
    while True:
        await asyncio.sleep(period)
        if watched.is_set():
            reply = await exchange("GET", url, {}, b"")
            assert reply.status == 200, reply.body


if __name__ == "__main__":
    typer.run(main)
