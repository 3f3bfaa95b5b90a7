"""`python -m benchmarks.formats`: quantised weights, against llama.cpp on the same file."""

import sys
from contextlib import ExitStack
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.install import quantised_file
from benchmarks.isolation import bring_up_loopback, exec_isolated
from benchmarks.locations import MODEL
from benchmarks.process import RunningServer
from benchmarks.same_file import (
    Rates,
    compare,
    prefill_and_stream,
    serving_headway,
    urgent_beside_bulk,
)
from headway.bench import workloads
from headway.bench.client import RequestShape

LONG = RequestShape(prompt_tokens=4000, output_tokens=64)


class WeightFormat(StrEnum):
    Q8_0 = "Q8_0"
    Q4_K_M = "Q4_K_M"


class FormatWorkload(StrEnum):
    LONE = "lone"
    SIXTEEN = "16-streams"
    LONG = "long"
    URGENT = "urgent"


def main(
    model: Annotated[str, typer.Option(help="A name on the hub.")] = MODEL,
    format: Annotated[list[WeightFormat] | None, typer.Option(show_default="both")] = None,
    load: Annotated[list[FormatWorkload] | None, typer.Option(show_default="all")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Rounds of each load.")] = 3,
    isolated: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Measure quantised weights against llama.cpp on the same file."""
    files = {kind: quantised_file(model, kind) for kind in format or WeightFormat}
    if not isolated:
        exec_isolated("benchmarks.formats", *sys.argv[1:], "--isolated")
    bring_up_loopback()
    for kind, file in files.items():
        print(f"{kind}, a file of {file.stat().st_size / 1e6:,.0f} MB")
        targets = {"file": [str(file)]}
        if kind is WeightFormat.Q8_0:
            targets["int8"] = [model, "--quantize=int8"]
        with ExitStack() as servers:
            ours = {
                name: servers.enter_context(serving_headway(name, a)) for name, a in targets.items()
            }
            for each in load or FormatWorkload:
                _run(each, ours, file, repeats)


def _run(load: FormatWorkload, ours: dict[str, RunningServer], file: Path, repeats: int) -> None:
    alone = "-np 1 --ctx-size 4352"
    match load:
        case FormatWorkload.LONE:
            compare(_one_stream, ours, file, alone, 2 * repeats - 1)
            compare(_prefill, ours, file, alone, 2 * repeats - 1)
        case FormatWorkload.SIXTEEN:
            compare(_sixteen_streams, ours, file, "-np 16 --ctx-size 8192", repeats)
        case FormatWorkload.LONG:
            compare(partial(prefill_and_stream, LONG), ours, file, alone, repeats)
        case FormatWorkload.URGENT:
            urgent_beside_bulk(ours, repeats)


async def _one_stream(complete: workloads.Complete) -> Rates:
    return {"one stream": await workloads.one_stream(complete)}


async def _prefill(complete: workloads.Complete) -> Rates:
    return {"prefill": await workloads.prefill(complete)}


async def _sixteen_streams(complete: workloads.Complete) -> Rates:
    return {"16 streams": await workloads.sixteen_streams(complete)}


if __name__ == "__main__":
    typer.run(main)
