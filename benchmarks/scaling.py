"""`python -m benchmarks.scaling`: speed with 1, 2, 4 and more threads, and with the default."""

from typing import Annotated

import typer
import uvloop

from benchmarks.launches import NO_DRAFTS, headway
from benchmarks.loads import Rates, measure_rates
from benchmarks.machine import describe_machine
from benchmarks.models import file_of
from benchmarks.plan import Load, Model
from benchmarks.trials import serving_warm
from headway.bench.client import BenchClient
from headway.device.machine import usable_cores
from headway.device.topology import candidate_placements


def main(
    model: Annotated[
        str | None, typer.Argument(help="A name or a path.", show_default=Model.DENSE.display_name)
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Rounds, of which the best counts.")] = 3,
) -> None:
    """Measure one stream, prefill and 16 streams at each number of threads."""
    model = model or str(file_of(Model.DENSE))
    powers = {2**power for power in range(usable_cores().bit_length())}
    counts = sorted(powers | {each.threads for each in candidate_placements()})
    flags = {str(threads): [f"--threads={threads}"] for threads in counts}
    flags["default"] = []
    rounds: dict[str, list[Rates]] = {name: [] for name in flags}
    for _ in range(repeats):  # in turns, so that the machine's drift touches all alike
        for name in flags:
            rounds[name].append(_measure(model, flags[name]))

    figures = rounds["1"][0]
    best = {name: [max(each[f] for each in rounds[name]) for f in figures] for name in rounds}
    print(f"Tokens a second. {describe_machine()}\n")
    print(f"| threads | {' | '.join(figures)} |\n|---|{'---|' * len(figures)}")
    for name, rates in best.items():
        pairs = zip(rates, best["1"], strict=True)
        print(f"| {name} |", *(f"{rate:,.1f} ({rate / alone:.2f}x) |" for rate, alone in pairs))


def _measure(model: str, flags: list[str]) -> Rates:
    with serving_warm(headway(model, NO_DRAFTS, *flags)) as server:
        client = BenchClient(server.url)
        lone = uvloop.run(measure_rates(Load.LONE, Model.DENSE, client))
        return lone | uvloop.run(measure_rates(Load.SIXTEEN, Model.DENSE, client))


if __name__ == "__main__":
    typer.run(main)
