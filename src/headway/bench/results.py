"""What the workloads measured and the figures that follow from it, as JSON or as a table."""

from statistics import median

import numpy as np
from pydantic import BaseModel, Field, computed_field
from rich.table import Column, Table
from rich.text import Text

from headway.bench import Workload

# mypy cannot follow a decorator on top of `property`, which is how pydantic spells these.
# mypy: disable-error-code="prop-decorator"


class Throughput(BaseModel):
    runs: list[float]
    """Tokens a second, for each repeat."""

    @computed_field
    @property
    def tokens_per_second(self) -> float:
        return median(self.runs)


class Latency(BaseModel):
    """One urgent request, timed from when it was sent."""

    first_token_seconds: float
    total_seconds: float

    @staticmethod
    def median_of(latencies: list["Latency"]) -> "Latency":
        return Latency(
            first_token_seconds=median(each.first_token_seconds for each in latencies),
            total_seconds=median(each.total_seconds for each in latencies),
        )


class ContentionRun(BaseModel):
    """One run of urgent requests beside a bulk job, and of each alone."""

    idle: list[Latency]
    beside_job: list[Latency]
    job_alone_seconds: float
    job_beside_urgent_seconds: float

    @property
    def slowdown(self) -> float:
        return Latency.median_of(self.beside_job).total_seconds / self._idle.total_seconds

    def relative(self, latencies: list[Latency]) -> list[float]:
        """Each one's total time, as a multiple of the median when idle."""
        return [each.total_seconds / self._idle.total_seconds for each in latencies]

    @property
    def first_token_slowdown(self) -> float:
        beside_job = Latency.median_of(self.beside_job)
        return beside_job.first_token_seconds / self._idle.first_token_seconds

    @property
    def bulk_kept(self) -> float:
        """1 if the job lost only the time that the urgent requests take on an idle server."""
        urgent_seconds = len(self.beside_job) * self._idle.total_seconds
        return (self.job_alone_seconds + urgent_seconds) / self.job_beside_urgent_seconds

    @property
    def _idle(self) -> Latency:
        return Latency.median_of(self.idle)


class Contention(BaseModel):
    """Each ratio is taken within a run, where drift touches both sides, and then the median."""

    runs: list[ContentionRun]

    @computed_field
    @property
    def slowdown(self) -> float:
        return median(run.slowdown for run in self.runs)

    @computed_field
    @property
    def tail_slowdown(self) -> float:
        """The 95th percentile of the urgent requests beside the job, over all runs."""
        return _tail([ratio for run in self.runs for ratio in run.relative(run.beside_job)])

    @computed_field
    @property
    def idle_tail(self) -> float:
        """The same of the idle ones: how much of `tail_slowdown` is the machine's own noise."""
        return _tail([ratio for run in self.runs for ratio in run.relative(run.idle)])

    @computed_field
    @property
    def first_token_slowdown(self) -> float:
        return median(run.first_token_slowdown for run in self.runs)

    @computed_field
    @property
    def bulk_kept(self) -> float:
        return median(run.bulk_kept for run in self.runs)

    @computed_field
    @property
    def job_alone_seconds(self) -> float:
        return median(run.job_alone_seconds for run in self.runs)

    @property
    def idle(self) -> list[Latency]:
        return [latency for run in self.runs for latency in run.idle]

    @property
    def beside_job(self) -> list[Latency]:
        return [latency for run in self.runs for latency in run.beside_job]


def _tail(values: list[float]) -> float:
    return float(np.percentile(values, 95))


class ServerResults(BaseModel):
    model: str
    throughput: dict[Workload, Throughput] = Field(default_factory=dict)
    urgent_beside_bulk: Contention | None = None


def results_table(results: ServerResults) -> Table:
    table = Table(
        Column("workload", no_wrap=True),
        "measure",
        Column("median", justify="right"),
        "detail",
        title=Text(results.model),
    )
    for workload, throughput in results.throughput.items():
        unit = "prompt tokens/s" if workload is Workload.PREFILL else "output tokens/s"
        runs = throughput.runs
        spread = f"{min(runs):,.1f} to {max(runs):,.1f}" if len(runs) > 1 else "one run"
        table.add_row(workload, unit, f"{throughput.tokens_per_second:,.1f}", spread)
    if results.urgent_beside_bulk is not None:
        _add_contention(table, results.urgent_beside_bulk)
    return table


def _add_contention(table: Table, contention: Contention) -> None:
    idle, busy = Latency.median_of(contention.idle), Latency.median_of(contention.beside_job)
    total = _change(idle.total_seconds, busy.total_seconds)
    first_token = _change(idle.first_token_seconds, busy.first_token_seconds)
    job_alone = f"job alone: {contention.job_alone_seconds:,.1f} s"
    table.add_section()
    table.add_row(Workload.URGENT_BESIDE_BULK, "total time", f"{contention.slowdown:.2f}x", total)
    idle_tail = f"when idle: {contention.idle_tail:.2f}x"
    table.add_row("", "95th percentile", f"{contention.tail_slowdown:.2f}x", idle_tail)
    table.add_row("", "first token", f"{contention.first_token_slowdown:.2f}x", first_token)
    table.add_row("", "bulk kept", f"{contention.bulk_kept:.0%}", job_alone)


def _change(idle_seconds: float, busy_seconds: float) -> str:
    return f"{idle_seconds * 1e3:,.0f} -> {busy_seconds * 1e3:,.0f} ms"
