"""A report as Markdown. `python -m benchmarks.tables [REPORT.json]` prints one again."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.locations import PUBLISHED_REPORT
from benchmarks.plan import Server
from benchmarks.report import Report
from headway.bench import Workload
from headway.bench.results import Contention, Latency

Row = Sequence[str]


def markdown(report: Report) -> str:
    sections = [
        _machine(report),
        _throughput(report),
        _contention(report),
        _trials(report),
        *(f"Failed: {failure}" for failure in report.failures),
    ]
    return "\n\n".join(filter(None, sections))


def _machine(report: Report) -> str:
    machine = report.machine
    return (
        f"{machine.cpu}, {machine.cores} cores ({', '.join(machine.vector_extensions)}), "
        f"on {report.date}. It reads memory at {machine.limits.read_bytes_per_second / 1e9:.1f} "
        f"GB/s and peaks at {machine.limits.flops / 1e9:.0f} GFLOP/s in fp32."
    )


def _throughput(report: Report) -> str:
    servers = report.plan.servers
    rows = []
    for workload in report.plan.workloads:
        rates = {
            server: trial.tokens_per_second(workload)
            for server in servers
            if (trial := report.best(server, workload)) is not None
        }
        if not rates:
            continue
        ours = rates.get(Server.HEADWAY)
        peer = max((rates[each] for each in rates if each is not Server.HEADWAY), default=None)
        limit = report.machine.limits.tokens_per_second(workload)
        rows.append(
            [
                workload,
                *(_cell(rates.get(server)) for server in servers),
                _cell(_ratio(ours, peer), "**{:.2f}x**"),
                _cell(limit),
                _cell(_ratio(ours, limit), "{:.0%}"),
            ]
        )
    names = [server.display_name for server in servers]
    return _table(
        ["tokens/s", *names, "Headway / better peer", "machine's limit", "Headway / limit"], rows
    )


def _contention(report: Report) -> str:
    columns: dict[str, Callable[[Contention], str]] = {
        "idle": lambda each: _milliseconds(each.idle),
        "beside the job": lambda each: _milliseconds(each.beside_job),
        "slowdown": lambda each: f"{each.slowdown:.2f}x",
        "first token": lambda each: f"{each.first_token_slowdown:.2f}x",
        "urgent requests": lambda each: str(len(each.beside_job)),
        "job alone": lambda each: f"{each.job_alone_seconds:.1f} s",
        "bulk kept": lambda each: f"{each.bulk_kept:.0%}",
    }
    rows = [
        [_name(trial.server, trial.settings), *(cell(contention) for cell in columns.values())]
        for trial, contention in report.contentions()
    ]
    return _table(["urgent beside bulk", *columns], rows)


def _trials(report: Report) -> str:
    workloads = [each for each in report.plan.workloads if each is not Workload.URGENT_BESIDE_BULK]
    rows = [
        [
            _name(trial.server, trial.settings),
            *(
                _cell(trial.tokens_per_second(each) if each in trial.results.throughput else None)
                for each in workloads
            ),
            f"{trial.ready_seconds:.1f} s",
            f"{trial.idle_cores:.1%}",
            f"{trial.resident_bytes / 1e6:,.0f} MB",
            f"{trial.peak_resident_bytes / 1e6:,.0f} MB",
            f"{trial.others_cores:.0%}",
        ]
        for trial in report.trials
    ]
    costs = ["ready in", "idle CPU", "memory", "peak memory"]
    return _table(["settings", *workloads, *costs, "other load"], rows)


def _name(server: Server, settings: str) -> str:
    return f"{server.display_name}, `{settings}`"


def _milliseconds(latencies: list[Latency]) -> str:
    return f"{Latency.median_of(latencies).total_seconds * 1e3:,.0f} ms"


def _ratio(value: float | None, base: float | None) -> float | None:
    return None if value is None or base is None else value / base


def _cell(value: float | None, template: str = "{:,.1f}") -> str:
    return "" if value is None else template.format(value)


def _table(header: Row, rows: Sequence[Row]) -> str:
    if not rows:
        return ""
    alignment = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, alignment, *rows])


def main(
    report: Annotated[Path, typer.Argument(exists=True, dir_okay=False)] = PUBLISHED_REPORT,
) -> None:
    """Print a comparison's tables."""
    print(markdown(Report.load(report)))


if __name__ == "__main__":
    typer.run(main)
