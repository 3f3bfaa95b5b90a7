"""`python -m benchmarks.formats`: quantised weights, against llama.cpp on the same file."""

import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Annotated

import typer
import uvloop

from benchmarks.install import quantised_file
from benchmarks.isolation import bring_up_loopback, exec_isolated
from benchmarks.launches import Launch, headway, llama_server
from benchmarks.locations import MODEL, SCRATCH
from benchmarks.plan import Server
from benchmarks.process import serving
from benchmarks.trials import CONTENDER
from headway.bench import workloads
from headway.bench.client import BenchClient, RequestShape
from headway.bench.results import Contention

Rates = dict[str, float]
Measure = Callable[[workloads.Complete], Awaitable[Rates]]

LONG = RequestShape(prompt_tokens=4000, output_tokens=64)
_ports = count(8400)


class WeightFormat(StrEnum):
    Q8_0 = "Q8_0"
    Q4_K_M = "Q4_K_M"


class FormatWorkload(StrEnum):
    LONE = "lone"
    SIXTEEN = "16-streams"
    LONG = "long"
    URGENT = "urgent"


def main(
    model: Annotated[str, typer.Option(help="A name on the hub.")] = MODEL,
    format: Annotated[list[WeightFormat] | None, typer.Option(show_default="both")] = None,
    load: Annotated[list[FormatWorkload] | None, typer.Option(show_default="all")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Rounds of each load.")] = 3,
    isolated: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """The servers take turns at each load, so that the machine's drift touches all of them."""
    files = {kind: quantised_file(model, kind) for kind in format or WeightFormat}
    if not isolated:
        exec_isolated("benchmarks.formats", *sys.argv[1:], "--isolated")
    bring_up_loopback()
    SCRATCH.mkdir(parents=True, exist_ok=True)
    for kind, file in files.items():
        print(f"{kind}, a file of {file.stat().st_size / 1e6:,.0f} MB")
        targets = {"file": [str(file)]}
        if kind is WeightFormat.Q8_0:
            targets["int8"] = [model, "--quantize=int8"]
        with ExitStack() as servers:
            ours = {name: servers.enter_context(_headway(name, a)) for name, a in targets.items()}
            for each in load or FormatWorkload:
                _run(each, ours, file, repeats)


def _run(load: FormatWorkload, ours: dict[str, BenchClient], file: Path, repeats: int) -> None:
    alone = "-np 1 --ctx-size 4352"
    match load:
        case FormatWorkload.LONE:
            _compare(_one_stream, ours, file, alone, 2 * repeats - 1)
            _compare(_prefill, ours, file, alone, 2 * repeats - 1)
        case FormatWorkload.SIXTEEN:
            _compare(_sixteen_streams, ours, file, "-np 16 --ctx-size 8192", repeats)
        case FormatWorkload.LONG:
            _compare(_long_context, ours, file, alone, repeats)
        case FormatWorkload.URGENT:
            for name, client in ours.items():
                load_once = partial(workloads.urgent_beside_bulk, client.complete)
                run = Contention(runs=[uvloop.run(load_once()) for _ in range(repeats)])
                print(
                    f"  urgent beside bulk, {name}: {run.slowdown:.2f}x, first token "
                    f"{run.first_token_slowdown:.2f}x, {run.bulk_kept:.0%} of bulk kept"
                )


def _compare(
    measure: Measure, ours: dict[str, BenchClient], file: Path, flags: str, repeats: int
) -> None:
    with _llama_cpp(file, f"{flags} -fa on") as on, _llama_cpp(file, f"{flags} -fa off") as off:
        peers, rounds = [on, off], []
        for _ in range(repeats):
            rates = {name: uvloop.run(measure(client.complete)) for name, client in ours.items()}
            theirs = [uvloop.run(measure(peer.complete)) for peer in peers]
            best = {figure: max(each[figure] for each in theirs) for figure in theirs[0]}
            rounds.append((rates, best))
            peers = [
                peer
                for peer, each in zip(peers, theirs, strict=True)
                if any(each[figure] >= CONTENDER * best[figure] for figure in best)
            ]
    for figure in best:
        for name in ours:
            runs = [(rates[name][figure], best[figure]) for rates, best in rounds]
            rate, peer = map(median, zip(*runs, strict=True))
            ratio = median(rate / peer for rate, peer in runs)
            print(f"  {figure}, {name}: {rate:,.1f} tokens/s against {peer:,.1f}, {ratio:.2f}x")


async def _one_stream(complete: workloads.Complete) -> Rates:
    return {"one stream": await workloads.one_stream(complete)}


async def _prefill(complete: workloads.Complete) -> Rates:
    return {"prefill": await workloads.prefill(complete)}


async def _sixteen_streams(complete: workloads.Complete) -> Rates:
    return {"16 streams": await workloads.sixteen_streams(complete)}


async def _long_context(complete: workloads.Complete) -> Rates:
    timing = await complete(LONG)
    return {
        "long prefill": LONG.prompt_tokens / (timing.first_token - timing.sent),
        "long stream": (LONG.output_tokens - 1) / (timing.last_token - timing.first_token),
    }


@contextmanager
def _headway(name: str, arguments: list[str]) -> Iterator[BenchClient]:
    launch = headway(*arguments)
    with serving(launch, next(_ports), SCRATCH / f"formats-{name}.log") as server:
        megabytes = server.resident_bytes() / 1e6
        print(f"  {name}: ready in {server.ready_seconds:.1f} s with {megabytes:,.0f} MB")
        yield _warm(server.url)


@contextmanager
def _llama_cpp(file: Path, flags: str) -> Iterator[BenchClient]:
    launch = Launch(Server.LLAMA_CPP, flags, frozenset(), llama_server(file, flags))
    with serving(launch, port := next(_ports), SCRATCH / f"formats-{port}.log") as server:
        yield _warm(server.url)


def _warm(url: str) -> BenchClient:
    client = BenchClient(url)
    uvloop.run(client.complete(RequestShape(prompt_tokens=32, output_tokens=8)))
    return client


if __name__ == "__main__":
    typer.run(main)
