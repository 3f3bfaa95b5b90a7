"""A report as Markdown. `python -m benchmarks.tables [REPORT.json]` prints one again."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Annotated

import typer

from benchmarks.locations import PUBLISHED_REPORT
from benchmarks.plan import Model, Server
from benchmarks.report import Comparison, Report, Trial, median_ratio
from headway.bench.results import Contention, Latency

Row = Sequence[str]
PEERS = Server.LLAMA_CPP, Server.VLLM


def markdown(report: Report) -> str:
    sections = [
        *dict.fromkeys(str(comparison.machine) for comparison in report.comparisons),
        *(_rates(report, model) for model in Model),
        _contention(report),
    ]
    return "\n\n".join(filter(None, sections))


def _rates(report: Report, model: Model) -> str:
    rows = [row for each in report.comparisons if each.model is model for row in _rate_rows(each)]
    peers = [title for peer in PEERS for title in (peer.display_name, "lead")]
    header = [f"{model.display_name}, tokens/s", "Headway", "against its first", *peers]
    return _table([*header, "of the limit"], rows)


def _rate_rows(comparison: Comparison) -> Iterator[Row]:
    ours = [trial for trial in comparison.trials if trial.server is Server.HEADWAY]
    for figure in ours[0].rates if ours else ():
        limits = comparison.limits.get(figure)
        for trial in ours:
            rates, is_first = trial.rates[figure], trial is ours[0]
            row = [figure if is_first else f"with `{trial.settings}`", f"{median(rates):,.1f}"]
            row.append("" if is_first else f"{median_ratio(rates, ours[0].rates[figure]):.2f}x")
            for peer in PEERS:
                row += _peer_cells(rates, comparison.best(peer, figure), figure)
            yield [*row, f"{median_ratio(rates, limits):.0%}" if limits and is_first else ""]


def _peer_cells(rates: list[float], peer: Trial | None, figure: str) -> Row:
    if peer is None:
        return "", ""
    theirs = peer.rates[figure]
    return f"{median(theirs):,.1f} (`{peer.settings}`)", f"**{median_ratio(rates, theirs):.2f}x**"


def _contention(report: Report) -> str:
    columns: dict[str, Callable[[Contention], str]] = {
        "idle": lambda each: f"{Latency.median_of(each.idle).total_seconds:.2f} s",
        "slowdown": lambda each: f"{each.slowdown:.2f}x",
        "95th percentile": lambda each: f"{each.tail_slowdown:.2f}x",
        "the same, idle": lambda each: f"{each.idle_tail:.2f}x",
        "first token": lambda each: f"{each.first_token_slowdown:.2f}x",
        "urgent requests": lambda each: str(len(each.beside_job)),
        "job alone": lambda each: f"{each.job_alone_seconds:.1f} s",
        "bulk kept": lambda each: f"{each.bulk_kept:.0%}",
    }
    rows = [
        [
            f"{comparison.load}: {comparison.model.display_name}",
            f"{trial.server.display_name}, `{trial.settings}`",
            *(cell(contention) for cell in columns.values()),
        ]
        for comparison, trial, contention in report.contentions()
    ]
    return _table(["urgent beside bulk", "server", *columns], rows)


def _table(header: Row, rows: Sequence[Row]) -> str:
    """Without the columns that are empty."""
    if not rows:
        return ""
    alignment = ["---", *["---:"] * (len(header) - 1)]
    columns = [each for each in zip(header, alignment, *rows, strict=True) if any(each[2:])]
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))


def main(
    report: Annotated[Path, typer.Argument(exists=True, dir_okay=False)] = PUBLISHED_REPORT,
) -> None:
    """Print a comparison's tables."""
    print(markdown(Report.load(report)))


if __name__ == "__main__":
    typer.run(main)
