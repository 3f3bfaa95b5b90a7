"""`python -m benchmarks.tasks`: the task runtime beside Ray and `ProcessPoolExecutor`."""

import json
import os
import subprocess
import sys
from statistics import median

from benchmarks.isolation import bring_up_loopback, exec_isolated
from headway.machine import usable_cores

ROUNDS = 3
RUNTIMES = {"Headway": "headway", "Ray": "ray", "`ProcessPoolExecutor`": "pool"}


def measure(name: str) -> dict[str, float]:
    environment = os.environ | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    command = [sys.executable, "-m", "benchmarks.task_loads", name, str(usable_cores())]
    printed = subprocess.check_output(command, env=environment, timeout=600)
    figures: dict[str, float] = json.loads(printed.splitlines()[-1])
    return figures


def main() -> None:
    bring_up_loopback()
    # In turns, so that a slow minute of the machine's does not fall on one runtime alone.
    rounds = [{title: measure(name) for title, name in RUNTIMES.items()} for _ in range(ROUNDS)]
    figures = {
        title: {load: median(each[title][load] for each in rounds) for load in loads}
        for title, loads in rounds[0].items()
    }
    print(f"| | {' | '.join(figures)} | Headway's lead over Ray |")
    print("| --- |" + " ---: |" * (len(figures) + 1))
    for load, ours in figures["Headway"].items():
        rays = figures["Ray"][load]
        lead = ours / rays if load.endswith("/s") else rays / ours
        cells = [f"{each[load]:,.1f}" if load in each else "" for each in figures.values()]
        print(f"| {load} | {' | '.join(cells)} | **{lead:,.1f}x** |")
    print("\n| Headway alone | |\n| --- | ---: |")
    for load, figure in measure("scale").items():
        print(f"| {load} | {figure:,.1f} |")


if __name__ == "__main__":
    # Ray's head calls cloud metadata addresses, so it gets a network with only loopback.
    main() if sys.argv[1:] == ["--isolated"] else exec_isolated("benchmarks.tasks", "--isolated")
