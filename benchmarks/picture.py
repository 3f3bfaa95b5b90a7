"""Draws urgent-beside-bulk from a report: `python -m benchmarks.picture [REPORT] [PICTURE]`."""

import textwrap
from pathlib import Path
from typing import Annotated

import matplotlib
import typer
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from benchmarks.locations import PUBLISHED_PICTURE, PUBLISHED_REPORT
from benchmarks.machine import Machine
from benchmarks.plan import Load, Model, Server
from benchmarks.report import Comparison, Report, Trial
from headway.bench.results import Contention, Latency

# There is no background, so each colour is a mid-tone that stands out from white and from black.
INK = "#737d88"
IDLE = "#8c959f"
HEADWAY = "#1a9a5c"
PEER = "#d9622b"

WIDTH_INCHES = 9.0
ROW_INCHES = 0.8
HEADER_INCHES = 0.95
FOOTER_INCHES = 0.75


def draw(report: Report, path: Path) -> None:
    """The suffix of `path` picks the format."""
    rows = _rows(report)
    height = HEADER_INCHES + ROW_INCHES * len(rows) + FOOTER_INCHES
    figure = Figure(figsize=(WIDTH_INCHES, height))
    axes = figure.add_axes((0.3, FOOTER_INCHES / height, 0.53, ROW_INCHES * len(rows) / height))
    slowest = max(each.total_seconds for *_, contention in rows for each in contention.beside_job)
    _style(axes, len(rows), slowest)
    for y, row in enumerate(rows):
        _draw_row(axes, y, *row)
    _caption(figure, rows[0][0].machine, height)
    # A fixed salt and no date, so that the same report gives the same file.
    with matplotlib.rc_context({"svg.hashsalt": "headway"}):
        figure.savefig(path, transparent=True, dpi=150, metadata={"Date": None})


def _rows(report: Report) -> list[tuple[Comparison, Trial, Contention]]:
    """Each server once, on the dense model. vLLM runs it only in BF16."""
    return [
        (comparison, trial, contention)
        for comparison, trial, contention in report.contentions()
        if comparison.load is Load.URGENT
        and comparison.model is (Model.BF16 if trial.server is Server.VLLM else Model.DENSE)
    ]


def _style(axes: Axes, rows: int, slowest: float) -> None:
    axes.set(xlim=(0, slowest * 1.25), ylim=(rows - 0.5, -0.5), yticks=[])
    axes.spines[:].set_visible(False)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g} s"))
    axes.tick_params(length=0, labelcolor=INK, labelsize=9)
    axes.grid(axis="x", color=INK, alpha=0.2, linewidth=0.6)
    axes.set_axisbelow(True)
    axes.text(1.03, 1, "slowdown", color=INK, size=10, va="bottom", transform=axes.transAxes)


def _draw_row(
    axes: Axes, y: int, comparison: Comparison, trial: Trial, contention: Contention
) -> None:
    colour = HEADWAY if trial.server is Server.HEADWAY else PEER
    idle = Latency.median_of(contention.idle).total_seconds
    busy = Latency.median_of(contention.beside_job).total_seconds
    requests = [each.total_seconds for each in contention.beside_job]
    axes.barh(y - 0.19, idle, height=0.16, color=IDLE)
    axes.barh(y + 0.09, busy, height=0.32, color=colour)
    axes.scatter(requests, [y + 0.33] * len(requests), s=22, marker="|", color=colour, linewidth=1)

    def label(x: float, y: float, text: str, color: str, size: float, bold: bool = False) -> None:
        """`x` is a share of the plot's width, and may lie outside it."""
        weight = "bold" if bold else "normal"
        transform = axes.get_yaxis_transform()
        axes.text(
            x, y, text, color=color, size=size, weight=weight, va="center", transform=transform
        )

    width = axes.get_xlim()[1]
    label(idle / width + 0.012, y - 0.19, f"{idle:.2f} s idle", INK, 9)
    label(busy / width + 0.012, y + 0.1, f"{busy:.2f} s", colour, 11, bold=True)
    label(-0.53, y - 0.17, trial.server.display_name, colour, 13, bold=True)
    settings = f"{comparison.model.display_name} {trial.settings}"
    label(-0.53, y + 0.22, textwrap.fill(settings, 42, break_on_hyphens=False), INK, 8)
    label(1.03, y - 0.08, f"{contention.slowdown:.2f}\N{MULTIPLICATION SIGN}", colour, 17, True)
    label(1.03, y + 0.24, f"{contention.bulk_kept:.0%} of bulk kept", INK, 9)


def _caption(figure: Figure, machine: Machine, height: float) -> None:
    left = 0.018
    title = "How long an urgent request takes while a bulk job runs"
    key = "Bars are medians, and each tick is one urgent request. Shorter is better."
    setup = (
        f"On {machine.cores} cores ({machine.cpu}). "
        "Urgent: 64 tokens in, 32 out. Job: 48 requests of 256 in, 64 out."
    )
    figure.text(left, 1 - 0.38 / height, title, color=INK, size=15, weight="bold")
    figure.text(left, 1 - 0.66 / height, key, color=INK, size=10)
    figure.text(left, 0.15 / height, setup, color=INK, size=8)


def main(
    report: Annotated[Path, typer.Argument(exists=True, dir_okay=False)] = PUBLISHED_REPORT,
    picture: Annotated[Path, typer.Argument(dir_okay=False)] = PUBLISHED_PICTURE,
) -> None:
    """Draw a comparison's urgent-beside-bulk results."""
    loaded = Report.load(report)
    if not _rows(loaded):
        raise typer.BadParameter(f"{report} has no run of urgent-beside-bulk")
    draw(loaded, picture)


if __name__ == "__main__":
    typer.run(main)
