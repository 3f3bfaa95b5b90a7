"""`python -m benchmarks.tasks [ROUNDS]`: the task runtime beside Ray and `ProcessPoolExecutor`."""

import json
import os
import subprocess
import sys
from statistics import median

from benchmarks.isolation import bring_up_loopback, exec_isolated
from headway.device.machine import usable_cores

ROUNDS = 3
RUNTIMES = {
    "Headway": "headway",
    "Headway on Ray": "headway-on-ray",
    "Ray": "ray",
    "`ProcessPoolExecutor`": "pool",
}


def measure(name: str) -> dict[str, float]:
    environment = os.environ | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    command = [sys.executable, "-m", "benchmarks.task_loads", name, str(usable_cores())]
    printed = subprocess.check_output(command, env=environment, timeout=600)
    figures: dict[str, float] = json.loads(printed.splitlines()[-1])
    return figures


def cell(load: str, title: str, figure: float | None, rays: float) -> str:
    """Each of Headway's figures has its lead over Ray beside it."""
    if figure is None:
        return ""
    text = f"{figure:,.0f}" if figure >= 100 else f"{figure:.1f}"
    lead = figure / rays if load.endswith("/s") else rays / figure
    return (
        f"{text} (**{lead:,.{2 if lead < 3 else 1}f}x**)" if title.startswith("Headway") else text
    )


def main(count: int) -> None:
    bring_up_loopback()
    # In turns, so that a slow minute of the machine's does not fall on one runtime alone.
    rounds = [{title: measure(name) for title, name in RUNTIMES.items()} for _ in range(count)]
    figures = {
        title: {load: median(each[title][load] for each in rounds) for load in loads}
        for title, loads in rounds[0].items()
    }
    print(f"| | {' | '.join(figures)} |")
    print("| --- |" + " ---: |" * len(figures))
    for load, rays in figures["Ray"].items():
        cells = [cell(load, title, each.get(load), rays) for title, each in figures.items()]
        print(f"| {load} | {' | '.join(cells)} |")
    print("\n| Headway alone | |\n| --- | ---: |")
    for load, figure in measure("scale").items():
        print(f"| {load} | {figure:,.1f} |")


if __name__ == "__main__":
    # Ray's head calls cloud metadata addresses, so it gets a network with only loopback.
    if sys.argv[1:2] != ["--isolated"]:
        exec_isolated("benchmarks.tasks", "--isolated", *sys.argv[1:])
    main(int(sys.argv[2]) if sys.argv[2:] else ROUNDS)
