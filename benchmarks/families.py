"""`python -m benchmarks.families`: experts and a hybrid, against llama.cpp on the same file."""

import shutil
import sys
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.install import quantised_file
from benchmarks.isolation import bring_up_loopback, exec_isolated
from benchmarks.locations import PEER_MODEL
from benchmarks.same_file import (
    Rates,
    compare,
    prefill_and_stream,
    serving_headway,
    urgent_beside_bulk,
)
from headway.bench import workloads
from headway.bench.client import RequestShape

LONE = RequestShape(prompt_tokens=512, output_tokens=48)
LONG = RequestShape(prompt_tokens=7680, output_tokens=64)
SHORT = RequestShape(prompt_tokens=32, output_tokens=32)


class FamilyModel(StrEnum):
    EXPERTS = "experts"
    HYBRID = "hybrid"


class FamilyWorkload(StrEnum):
    LONE = "lone"
    SIXTEEN = "16-streams"
    URGENT = "urgent"
    LONG = "long"


def main(
    model: Annotated[list[FamilyModel] | None, typer.Option(show_default="both")] = None,
    load: Annotated[list[FamilyWorkload] | None, typer.Option(show_default="all")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Rounds of the short loads.")] = 5,
    isolated: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Measure a mixture of experts and a hybrid against llama.cpp on the same Q4_K_M file."""
    files = {name: _FILES[name]() for name in model or FamilyModel}
    if not isolated:
        exec_isolated("benchmarks.families", *sys.argv[1:], "--isolated")
    bring_up_loopback()
    for name, file in files.items():
        print(f"{name}, a file of {file.stat().st_size / 1e6:,.0f} MB")
        with serving_headway("Headway", [str(file)]) as server:
            ours, alone = {"Headway": server}, "-np 1 --ctx-size 8192"
            for each in load or FamilyWorkload:
                match each:
                    case FamilyWorkload.LONE:
                        compare(partial(prefill_and_stream, LONE), ours, file, alone, repeats)
                    case FamilyWorkload.SIXTEEN:
                        compare(_sixteen_streams, ours, file, "-np 16 --ctx-size 8192", repeats)
                    case FamilyWorkload.URGENT:
                        urgent_beside_bulk(ours, 3)
                    case FamilyWorkload.LONG:
                        compare(partial(prefill_and_stream, LONG), ours, file, alone, 1)
                print(f"  memory at its peak so far: {server.peak_resident_bytes() / 1e6:,.0f} MB")


async def _sixteen_streams(complete: workloads.Complete) -> Rates:
    return {"16 streams": await workloads.sixteen_streams(complete, SHORT, count=16)}


def hybrid_file() -> Path:
    return quantised_file("random-qwen3.5-0.8b", "Q4_K_M", _write_hybrid, "--no-mtp")


def _write_hybrid(folder: Path) -> None:
    """Qwen3.5-0.8B's shape with random weights, which cost as much to run as trained ones."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=248_320,
        tie_word_embeddings=True,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        max_position_embeddings=262_144,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):  # the converter takes only known ones
        shutil.copy(PEER_MODEL / name, folder)


_FILES: dict[FamilyModel, Callable[[], Path]] = {
    FamilyModel.EXPERTS: partial(
        quantised_file, "ibm-granite/granite-3.1-1b-a400m-instruct", "Q4_K_M"
    ),
    FamilyModel.HYBRID: hybrid_file,
}

if __name__ == "__main__":
    typer.run(main)
