"""`python -m benchmarks.agents`: a coding agent's turns, against llama.cpp on the same file."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from enum import StrEnum
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated

import typer
import uvloop

from benchmarks.agent_loads import (
    JOB_SLOTS,
    Json,
    TurnTiming,
    agent_requests,
    replay,
    replay_beside_job,
)
from benchmarks.install import quantised_file
from benchmarks.isolation import bring_up_loopback, exec_isolated
from benchmarks.launches import NO_DRAFTS, PEER_SETTINGS, headway, llama_cpp
from benchmarks.locations import LLAMA_CPP
from benchmarks.models import file_of
from benchmarks.plan import Model
from benchmarks.process import RunningServer
from benchmarks.trials import serving_warm

CONTEXT = 10_240
PEER_TEMPLATE = LLAMA_CPP / "src" / "models" / "templates" / "Qwen-Qwen2.5-7B-Instruct.jinja"
"""Neither model's own template writes earlier calls, so llama.cpp would leave them out of its
prompts. This one has the same markup for roles and calls."""

ALONE = f"-np 1 --ctx-size {CONTEXT}"
BESIDE_JOB = f"-np {1 + JOB_SLOTS} --ctx-size {(1 + JOB_SLOTS) * CONTEXT} -b 128 -ub 128"
"""llama.cpp has no priorities. The next best are a slot of the agent's own, and short steps."""


class AgentModel(StrEnum):
    DENSE = "dense"
    HYBRID = "hybrid"


_FILES: dict[AgentModel, Callable[[], Path]] = {
    AgentModel.DENSE: partial(quantised_file, "HuggingFaceTB/SmolLM3-3B", "Q4_K_M"),
    AgentModel.HYBRID: partial(file_of, Model.HYBRID),
}


def main(
    model: Annotated[AgentModel, typer.Option(help="SmolLM3-3B, or Qwen3.5-0.8B's shape.")] = (
        AgentModel.DENSE
    ),
    turns: Annotated[int, typer.Option(min=1, max=20)] = 20,
    peer_flags: Annotated[
        list[str] | None, typer.Option(help="Settings of llama.cpp to try; once for each.")
    ] = None,
    isolated: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Time each turn's first token on Headway and llama.cpp, idle and beside a bulk job."""
    file = _FILES[model]()
    if not isolated:
        exec_isolated("benchmarks.agents", *sys.argv[1:], "--isolated")
    bring_up_loopback()
    requests = list(agent_requests())[:turns]
    print(f"{model}, a file of {file.stat().st_size / 1e6:,.0f} MB")
    best = _fastest(peer_flags or PEER_SETTINGS, file, requests[0])

    launch = headway(str(file), NO_DRAFTS)
    with serving_warm(launch) as ours, _serving_peer(file, ALONE, best) as theirs:
        idle, peer_idle = uvloop.run(replay(requests, ours.url, theirs.url))
    with serving_warm(launch) as ours:
        beside = uvloop.run(replay_beside_job(requests, ours.url))
    with _serving_peer(file, BESIDE_JOB, best) as theirs:
        peer_beside = uvloop.run(replay_beside_job(requests, theirs.url))

    print(f"\nSeconds to the first token (cached / prompt tokens). llama.cpp has {best}.\n")
    print("| turn | Headway | beside the job | llama.cpp | beside the job |")
    print("| ---: " * 5 + "|")
    for number, row in enumerate(zip(idle, beside, peer_idle, peer_beside, strict=True), 1):
        cells = (f"{seconds:.2f} ({cached:,} / {prompt:,})" for seconds, prompt, cached in row)
        print(f"| {number} | {' | '.join(cells)} |")
    print("\n| time to the first token | all turns | median turn | worst turn |")
    print("| --- | ---: | ---: | ---: |")
    _print_ratios("Headway / llama.cpp, idle", idle, peer_idle)
    _print_ratios("Headway / llama.cpp, beside the job", beside, peer_beside)
    _print_ratios("Headway, beside the job / idle", beside, idle)
    _print_ratios("llama.cpp, beside the job / idle", peer_beside, peer_idle)


def _serving_peer(file: Path, slots: str, flags: str) -> AbstractContextManager[RunningServer]:
    return serving_warm(llama_cpp(file, slots, flags, "--chat-template-file", str(PEER_TEMPLATE)))


def _fastest(settings: Sequence[str], file: Path, request: Json) -> str:
    """The settings with which llama.cpp answers `request` soonest."""

    def seconds(flags: str) -> float:
        with _serving_peer(file, ALONE, flags) as server:
            [[timing]] = uvloop.run(replay([request], server.url))
        print(f"  llama.cpp's first turn with {flags}: {timing.first_token_seconds:.1f} s")
        return timing.first_token_seconds

    return min(settings, key=seconds) if len(settings) > 1 else settings[0]


def _print_ratios(title: str, turns: list[TurnTiming], baseline: list[TurnTiming]) -> None:
    seconds, base = ([turn.first_token_seconds for turn in each] for each in (turns, baseline))
    ratios = [a / b for a, b in zip(seconds, base, strict=True)]
    figures = sum(seconds) / sum(base), median(ratios), max(ratios)
    print(f"| {title} | {' | '.join(f'{ratio:.2f}x' for ratio in figures)} |")


if __name__ == "__main__":
    typer.run(main)
