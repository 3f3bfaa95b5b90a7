"""Headway and llama.cpp on one GGUF file. They take turns, so that drift touches both alike."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.launches import Launch, headway, llama_server
from benchmarks.locations import SCRATCH
from benchmarks.plan import Server
from benchmarks.process import RunningServer, serving
from benchmarks.trials import CONTENDER
from headway.bench import workloads
from headway.bench.client import BenchClient, RequestShape
from headway.bench.results import Contention

Rates = dict[str, float]
Measure = Callable[[workloads.Complete], Awaitable[Rates]]

PEER_SETTINGS = ("-fa on", "-fa off", "-fa on --no-repack", "-fa off --no-repack")
"""None of these is llama.cpp's best for every figure."""
_ports = count(8400)


@contextmanager
def serving_headway(name: str, arguments: list[str]) -> Iterator[RunningServer]:
    with _serving_warm(headway(*arguments)) as server:
        megabytes = server.resident_bytes() / 1e6
        print(f"  {name}: ready in {server.ready_seconds:.1f} s with {megabytes:,.0f} MB")
        yield server


@contextmanager
def serving_llama_cpp(
    file: Path, flags: str, template: Path | None = None
) -> Iterator[RunningServer]:
    command = llama_server(file, flags)
    if template:
        command += "--chat-template-file", str(template)
    with _serving_warm(Launch(Server.LLAMA_CPP, flags, frozenset(), command)) as server:
        yield server


def compare(
    measure: Measure, ours: Mapping[str, RunningServer], file: Path, flags: str, repeats: int
) -> None:
    """Prints each figure against llama.cpp's best, and the median of the rounds' ratios."""
    with ExitStack() as servers:
        peers = {
            settings: servers.enter_context(serving_llama_cpp(file, f"{flags} {settings}"))
            for settings in PEER_SETTINGS
        }
        rounds = []
        for _ in range(repeats):
            rates = {name: _measure(measure, server) for name, server in ours.items()}
            theirs = {settings: _measure(measure, peer) for settings, peer in peers.items()}
            figures = next(iter(rates.values()))
            best = {f: max((each[f], name) for name, each in theirs.items()) for f in figures}
            rounds.append((rates, best))
            peers = {
                settings: peer
                for settings, peer in peers.items()
                if any(theirs[settings][f] >= CONTENDER * best[f][0] for f in figures)
            }
    for figure, (_, settings) in best.items():
        for name in ours:
            runs = [(rates[name][figure], best[figure][0]) for rates, best in rounds]
            rate, peer = map(median, zip(*runs, strict=True))
            ratio = median(rate / peer for rate, peer in runs)
            against = f"against {peer:,.1f} ({settings})"
            print(f"  {figure}, {name}: {rate:,.1f} tokens/s {against}, {ratio:.2f}x")


def urgent_beside_bulk(ours: Mapping[str, RunningServer], repeats: int) -> None:
    for name, server in ours.items():
        load_once = partial(workloads.urgent_beside_bulk, BenchClient(server.url).complete)
        run = Contention(runs=[uvloop.run(load_once()) for _ in range(repeats)])
        print(
            f"  urgent beside bulk, {name}: {run.slowdown:.2f}x, first token "
            f"{run.first_token_slowdown:.2f}x, {run.bulk_kept:.0%} of bulk kept"
        )


async def prefill_and_stream(shape: RequestShape, complete: workloads.Complete) -> Rates:
    timing = await complete(shape)
    prompt = f"{shape.prompt_tokens:,} tokens"
    return {
        f"prefill of {prompt}": shape.prompt_tokens / (timing.first_token - timing.sent),
        f"one stream after {prompt}": (shape.output_tokens - 1)
        / (timing.last_token - timing.first_token),
    }


def _measure(measure: Measure, server: RunningServer) -> Rates:
    return uvloop.run(measure(BenchClient(server.url).complete))


@contextmanager
def _serving_warm(launch: Launch) -> Iterator[RunningServer]:
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with serving(launch, port := next(_ports), SCRATCH / f"{launch.server}-{port}.log") as server:
        short = RequestShape(prompt_tokens=32, output_tokens=8)
        uvloop.run(BenchClient(server.url).complete(short))
        yield server
