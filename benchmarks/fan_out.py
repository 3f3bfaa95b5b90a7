"""`python -m benchmarks.fan_out`: one deployment calls N others, on Headway and on Ray Serve."""

import subprocess
import sys
from collections import defaultdict
from itertools import product
from statistics import median
from typing import Annotated

import typer
from typer import Option

from benchmarks.fan_out_loads import FanOutResult, FanOutTrial, System
from headway.bench.load import DEFAULT_SECONDS, ClosedLoop
from headway.exceptions import HeadwayError

DEGREES = [4, 10]
TITLES = {
    System.DRIVER: "Headway, driver",
    System.GRAPH: "Headway, graph",
    System.RAY: "Ray Serve",
}

Rounds = dict[tuple[int, System], list[FanOutResult]]
"""By degree and system."""


def measure(trial: FanOutTrial) -> FanOutResult:
    command = [sys.executable, "-m", "benchmarks.fan_out_loads", trial.model_dump_json()]
    child = subprocess.run(command, stdout=subprocess.PIPE)
    if child.returncode:
        raise HeadwayError(f"{TITLES[trial.system]} failed at degree {trial.degree}; see above")
    return FanOutResult.model_validate_json(child.stdout.splitlines()[-1])


def table(rounds: Rounds, clients: int) -> str:
    """Each of Headway's figures has its lead over Ray Serve beside it, if that ran."""
    lines = [
        f"| degree | system | median latency, ms | requests/s, {clients} clients | start, s |",
        "| ---: | --- | ---: | ---: | ---: |",
    ]
    for (degree, system), ours in rounds.items():
        rays = None if system is System.RAY else rounds.get((degree, System.RAY))
        cells = [cell(name, ours, rays) for name in FanOutResult.model_fields]
        lines.append(f"| {degree} | {TITLES[system]} | {' | '.join(cells)} |")
    return "\n".join(lines)


def cell(name: str, ours: list[FanOutResult], rays: list[FanOutResult] | None) -> str:
    figure = median(getattr(each, name) for each in ours)
    is_rate = name == "requests_per_second"
    text = f"{figure:,.0f}" if is_rate else f"{figure:,.2f}"
    if rays is None:
        return text
    ratio = figure / median(getattr(each, name) for each in rays)
    return f"{text} (**{ratio if is_rate else 1 / ratio:,.1f}x**)"


def main(
    system: Annotated[
        list[System] | None, Option(help="Repeat it for more.", show_default="all")
    ] = None,
    degree: Annotated[list[int], Option(min=1, help="Nodes; repeat it for more.")] = DEGREES,
    startup_delay: Annotated[float, Option(min=0, help="Seconds for a node to start.")] = 0,
    compute_delay: Annotated[float, Option(min=0, help="Seconds for a node to reply.")] = 0,
    payload_size: Annotated[int, Option(min=0, help="Bytes sent to each node.")] = 0,
    clients: Annotated[int, Option(min=1, help="Calls at once, for the throughput.")] = 32,
    requests: Annotated[int | None, Option(min=1, help="Calls for each figure.")] = None,
    duration: Annotated[
        float | None, Option(help="Seconds for each figure.", show_default=f"{DEFAULT_SECONDS:g}")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Runs of each; the median is shown.")] = 3,
    address: Annotated[
        str | None, Option(help="A runtime for Headway to join.", show_default="embedded")
    ] = None,
    ray_nodes: Annotated[
        int, Option(min=0, max=2, help="Runs every system on a Ray cluster of one node or two.")
    ] = 0,
) -> None:
    """Measure a deployment that calls N others at once and sums their replies."""
    load = ClosedLoop(clients, requests, duration)
    figures: Rounds = defaultdict(list)
    # In turns, so that a slow minute of the machine's does not fall on one system alone.
    for _, width, name in product(range(rounds), degree, system or System):
        trial = FanOutTrial(
            system=name,
            degree=width,
            startup_delay=startup_delay,
            compute_delay=compute_delay,
            payload_size=payload_size,
            load=load,
            address=address,
            ray_nodes=ray_nodes,
        )
        figures[width, name].append(measure(trial))
        print(f"{TITLES[name]}, degree {width}: {figures[width, name][-1]}", file=sys.stderr)
    print(table(figures, clients))


if __name__ == "__main__":
    try:
        typer.run(main)
    except HeadwayError as error:
        sys.exit(f"error: {error}")
