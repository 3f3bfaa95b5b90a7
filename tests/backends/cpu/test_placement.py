"""Choosing threads and CPUs at load, and spreading memory over NUMA nodes."""

import os
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import pytest

from headway.backends.cpu import CpuEncoder, _kernels, packing, placement
from headway.checkpoints import Checkpoint, EncoderCheckpoint
from headway.device.topology import Placement
from headway.device.turn import SoleTurn
from headway.engine.encoders.async_encoder import AsyncEncoder
from headway.engine.loading import load, load_stage
from headway.engine.options import EngineOptions
from headway.exceptions import InvalidRequest
from headway.urgency import PriorityClass
from tests.backends.cpu.passes import open_backend
from tests.backends.cpu.test_forward import PAGES, TOKENS, logits
from tests.published import gemma4, qwen4


@pytest.mark.parametrize(
    ("times", "threads"),
    [
        ({4: [10, 40], 8: [10, 25]}, 8),
        ({4: [10, 40], 8: [15, 30]}, 4),  # the prompt gains more time, but a smaller part of it
        ({4: [10, 40], 8: [9.9, 39]}, 4),
        ({2: [20, 80], 4: [10, 40], 8: [12, 50]}, 4),
    ],
)
@pytest.mark.parametrize("stall", range(4))
def test_the_fewest_threads_that_are_about_the_fastest_win(times, threads, stall):
    calls = count()

    def time_on(candidate):
        return np.array(times[candidate.threads]) * (1 if next(calls) == stall else 1e-3)

    assert placement.fastest([Placement(each) for each in times], time_on).threads == threads


@pytest.fixture
def one_cpu_wins(monkeypatch):
    """Both candidates really run, and then the first is chosen. Gives its CPU."""
    cpu = max(os.sched_getaffinity(0))
    candidates = [Placement(2, (cpu,)), Placement(3)]
    monkeypatch.setattr(placement, "candidate_placements", lambda: candidates)
    monkeypatch.setattr(placement, "LEAST_GAIN", np.inf)
    return cpu


@pytest.mark.parametrize("case", [gemma4.CASES[0], qwen4.CASES[0]], ids=lambda case: case.name)
def test_workers_stay_on_the_chosen_cpus_and_no_bit_changes(published, one_cpu_wins, case):
    expected = logits(open_backend(published(case), threads=1), (TOKENS, 0, PAGES))
    allowed, before = os.sched_getaffinity(0), {each.id for each in psutil.Process().threads()}
    backend = open_backend(published(case))
    np.testing.assert_array_equal(logits(backend, (TOKENS, 0, PAGES)), expected)
    workers = {each.id for each in psutil.Process().threads()} - before
    assert [os.sched_getaffinity(worker) for worker in workers] == [{one_cpu_wins}]
    assert os.sched_getaffinity(0) == allowed
    assert backend.description.startswith("2 cores")


@pytest.mark.usefixtures("one_cpu_wins")
def test_an_encoder_and_the_smallest_context_are_timed_too(tiny_embedder, tiny_model):
    assert CpuEncoder(EncoderCheckpoint.open(tiny_embedder), 24).description.startswith("2 cores")
    assert open_backend(tiny_model, max_model_len=2).description.startswith("2 cores")


class ContendedTurn(SoleTurn):
    """Of every three requests, one is refused, and one is told to pause at once."""

    asked = released = 0

    def take(self, priority):
        self.asked += 1
        if self.asked % 3 == 2:
            self.pause_word[0] = PriorityClass.INTERACTIVE
        return self.asked % 3 != 1

    def release(self):
        self.released += 1


@pytest.mark.usefixtures("one_cpu_wins")
def test_timing_takes_the_turn_and_gives_way_to_urgent_work(tiny_model, tiny_embedder, monkeypatch):
    monkeypatch.setattr(placement, "ROUNDS", 2)
    stage = load_stage(Checkpoint.open(tiny_model), EngineOptions(), lambda _: ContendedTurn())
    AsyncEncoder(tiny_embedder, turn=(encoders_turn := ContendedTurn())).close()
    prompts = 8  # two rounds, two candidates and two lengths
    for turn in stage.turn, encoders_turn:
        assert (turn.asked, turn.released) == (3 * prompts, 2 * prompts)


@pytest.mark.usefixtures("one_cpu_wins")
def test_the_option_overrides_the_choice(tiny_model):
    assert load(tiny_model, EngineOptions(threads=1)).description.startswith("1 core,")
    with pytest.raises(InvalidRequest, match="threads must"):
        EngineOptions(threads=0)


def test_memory_is_interleaved_only_over_several_nodes(monkeypatch):
    def policy(nodes):
        monkeypatch.setattr(packing, "nodes_to_interleave", lambda: nodes)
        memory = packing.reserve(1 << 20, huge_pages=False)
        maps = [line.split() for line in Path("/proc/self/numa_maps").read_text().splitlines()]
        return [words[1] for words in maps if int(words[0], 16) <= memory.ctypes.data][-1]

    if not _kernels.interleave(packing.reserve(1, huge_pages=False), np.int32([0])):
        pytest.skip("this process may not set a NUMA policy")
    assert policy([]) == "default"
    assert policy([0, 1]).startswith("interleave:0")
