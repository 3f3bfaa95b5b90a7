"""Runs one load on every server that has to be compared, in turns."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count

import uvloop

from benchmarks.launches import Launch
from benchmarks.loads import SHAPES, Rates, highest_rates, measure_contention, measure_rates
from benchmarks.locations import SCRATCH
from benchmarks.machine import describe_machine, measure_limits
from benchmarks.models import has_limits
from benchmarks.plan import Load, Model, Server
from benchmarks.process import RunningServer, others_cpu_seconds, serving
from benchmarks.report import Comparison, Trial
from headway.bench.client import BenchClient, RequestShape
from headway.bench.results import Contention

QUIET_CORES = 0.05
"""A server whose threads spin at barriers can lose most of its speed to a busy neighbour."""
CONTENDER = 0.93
"""A peer's settings stay for the next round only if they reach this share of its best figure."""

_ports = count(8400)  # one each, so that no server waits for the last one's connections to end


@contextmanager
def serving_warm(launch: Launch) -> Iterator[RunningServer]:
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with serving(launch, port := next(_ports), SCRATCH / f"{launch.server}-{port}.log") as server:
        short = RequestShape(prompt_tokens=32, output_tokens=8)
        uvloop.run(BenchClient(server.url).complete(short))
        yield server


class Servers(ExitStack):
    """Keeps a server running from one load to the next, since vLLM takes minutes to start."""

    def __init__(self) -> None:
        super().__init__()
        self._running: dict[Launch, tuple[RunningServer, ExitStack]] = {}

    def run_only(self, launches: list[Launch]) -> dict[Launch, RunningServer]:
        for launch in self._running.keys() - launches:
            self._running.pop(launch)[1].close()
        for launch in launches:
            if launch not in self._running:
                stack = self.enter_context(ExitStack())
                self._running[launch] = stack.enter_context(serving_warm(launch)), stack
        return {launch: self._running[launch][0] for launch in launches}


def run_trials(
    model: Model, load: Load, servers: Mapping[Launch, RunningServer], rounds: int
) -> Comparison:
    trials = {
        launch: Trial(
            server=launch.server,
            settings=launch.settings,
            ready_seconds=server.ready_seconds,
            resident_bytes=server.resident_bytes,
        )
        for launch, server in servers.items()
    }
    comparison = Comparison(model=model, load=load, machine=describe_machine(), trials=[])
    comparison.trials = list(trials.values())
    started, others_before = time.perf_counter(), others_cpu_seconds()
    contenders = list(trials)
    for _ in range(rounds):
        if load in SHAPES and has_limits(model):
            _append(comparison.limits, highest_rates(load, model, measure_limits()))
        for launch in contenders:
            _run_round(trials[launch], model, load, BenchClient(servers[launch].url))
        rivals = [trials[launch] for launch in contenders]
        contenders = [each for each in contenders if _is_contender(trials[each], rivals)]
    others_seconds = max(0.0, others_cpu_seconds() - others_before)
    comparison.others_cores = others_seconds / (time.perf_counter() - started)
    if comparison.others_cores > QUIET_CORES:
        _say(f"warning: other programs used {comparison.others_cores:.2f} cores meanwhile")
    return comparison


def _run_round(trial: Trial, model: Model, load: Load, client: BenchClient) -> None:
    if load.is_contention:
        trial.contention = trial.contention or Contention(runs=[])
        trial.contention.runs.append(run := uvloop.run(measure_contention(load, model, client)))
        figures = f"{run.slowdown:.2f}x, {run.bulk_kept:.0%} kept"
    else:
        _append(trial.rates, rates := uvloop.run(measure_rates(load, model, client)))
        figures = ", ".join(f"{rate:,.1f}" for rate in rates.values())
    _say(f"{model}, {load}: {trial.server.display_name} ({trial.settings}): {figures}")


def _is_contender(trial: Trial, trials: list[Trial]) -> bool:
    """A peer gets one round beside a job, which takes it minutes and is far from a close call."""
    same_server = [each for each in trials if each.server is trial.server]
    return trial.server is Server.HEADWAY or any(
        max(rates) >= CONTENDER * max(max(each.rates[figure]) for each in same_server)
        for figure, rates in trial.rates.items()
    )


def _append(rounds: dict[str, list[float]], rates: Rates) -> None:
    for figure, rate in rates.items():
        rounds.setdefault(figure, []).append(rate)


def _say(line: str) -> None:
    print(line, file=sys.stderr)
