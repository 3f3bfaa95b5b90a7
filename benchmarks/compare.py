"""`python -m benchmarks.compare`: installs what is missing, then leaves the network to measure."""

import sys
from typing import Annotated

import typer

from benchmarks.install import install
from benchmarks.isolation import exec_isolated
from benchmarks.plan import Plan, Server
from headway.bench import Workload
from headway.exceptions import HeadwayError


def compare(
    server: Annotated[
        list[Server] | None,
        typer.Option(help="A server to run; repeat the option for more.", show_default="all"),
    ] = None,
    workload: Annotated[
        list[Workload] | None,
        typer.Option(help="A workload to run; repeat the option for more.", show_default="all"),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each throughput workload.")] = 3,
    urgent_repeats: Annotated[int, typer.Option(min=1, help="Runs of urgent-beside-bulk.")] = 1,
) -> None:
    """Measure Headway, llama.cpp and vLLM on this machine, one at a time.

    Only a run of every server on every workload replaces the published results and picture.
    """
    plan = Plan(
        servers=list(dict.fromkeys(server or Server)),
        workloads=list(dict.fromkeys(workload or Workload)),
        repeats=repeats,
        urgent_repeats=urgent_repeats,
    )
    try:
        for each in plan.servers:
            install(each)
        exec_isolated("benchmarks.measure", plan.model_dump_json())
    except HeadwayError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    typer.run(compare)
