"""`python -m benchmarks.compare`: installs what is missing, then leaves the network to measure."""

import signal
import sys
from typing import Annotated

import typer

from benchmarks.install import install
from benchmarks.isolation import bring_up_loopback, exec_isolated
from benchmarks.launches import launches
from benchmarks.locations import LATEST_REPORT, PUBLISHED_PICTURE, PUBLISHED_REPORT
from benchmarks.picture import draw
from benchmarks.plan import DEFAULT_LOADS, Load, Model, Server
from benchmarks.report import Report
from benchmarks.tables import markdown
from benchmarks.trials import Servers, run_trials
from headway.exceptions import HeadwayError

ROUNDS = {Load.LONE: 5, Load.LONG: 1, Load.URGENT: 2, Load.URGENT_CHATS: 1}
"""Any other load has three."""


def compare(
    model: Annotated[list[Model] | None, typer.Option(show_default="all")] = None,
    load: Annotated[list[Load] | None, typer.Option(show_default="those of the model")] = None,
    server: Annotated[list[Server] | None, typer.Option(show_default="all")] = None,
    rounds: Annotated[int | None, typer.Option(min=1, show_default="1 to 5")] = None,
    publish: Annotated[bool, typer.Option(help="Update the published report and picture.")] = False,
    isolated: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Measure Headway, llama.cpp and vLLM on this machine. Repeat an option to choose several."""
    plan = {
        (each, work): [it for it in launches(each, work) if it.server in (server or Server)]
        for each in model or Model
        for work in load or DEFAULT_LOADS[each]
    }
    if not isolated:
        for needed in {launch.server for wanted in plan.values() for launch in wanted}:
            install(needed)
        exec_isolated("benchmarks.compare", *sys.argv[1:], "--isolated")
    bring_up_loopback()
    report = Report()
    with Servers() as servers:
        for (each, work), wanted in plan.items():
            running = servers.run_only(wanted)
            report.add(run_trials(each, work, running, rounds or ROUNDS.get(work, 3)))
            report.save(LATEST_REPORT)
    print(markdown(report))
    if publish:
        _publish(report)


def _publish(report: Report) -> None:
    published = Report.load(PUBLISHED_REPORT)
    for comparison in report.comparisons:
        published.add(comparison)
    published.save(PUBLISHED_REPORT)
    draw(published, PUBLISHED_PICTURE)


if __name__ == "__main__":
    # Being told to end must unwind like Ctrl-C, or the servers would live on.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        typer.run(compare)
    except HeadwayError as error:
        sys.exit(f"error: {error}")
