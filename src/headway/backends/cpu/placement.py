"""Chooses a model's threads and CPUs, by timing its own layers on each candidate.

No rule could: whether a slow core or an SMT sibling helps depends on the memory, the instruction
set and the weights' type.
"""

import logging
import math
from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np

from headway.backends.cpu.memory import PAGE_SIZE
from headway.backends.cpu.model import CpuModel
from headway.backends.interface import ForwardBatch, Pause
from headway.device.machine import usable_cores
from headway.device.topology import Placement, candidate_placements
from headway.device.turn import SoleTurn, Turn
from headway.urgency import PriorityClass

logger = logging.getLogger("headway.llm.loading")

BYTES_PER_THREAD = 16 << 20
"""Of the layers that are timed. That is more than any cache holds, and takes milliseconds."""
ROUNDS = 4
ENOUGH_SECONDS = 1.0
"""No round starts after this long, except the second, since the first pays for page faults."""
LEAST_GAIN = 1.03
"""More threads must gain this much, since idle CPUs are of use to HTTP and to other programs."""


def placements_for(threads: int | None) -> list[Placement]:
    """The candidates, the largest last. The option `threads` leaves only one."""
    if threads is None:
        return candidate_placements()
    if threads > (usable := usable_cores()):
        message = "%d threads will be slow, since this process may use only %d CPUs."
        logger.warning(message, threads, usable)
    return [Placement(threads)]


def place_threads(
    model: CpuModel,
    candidates: Sequence[Placement],
    turn: Turn | None,
    *,
    nbytes: int,
    rows: Sequence[int],
) -> int:
    """Moves a model of `nbytes` to its fastest placement, and returns that one's threads.

    It times a prompt of each number of `rows`, which overwrites the first pages and state slot.
    """
    if len(candidates) == 1:
        return candidates[0].threads
    part = min(1, BYTES_PER_THREAD * candidates[-1].threads / nbytes)
    layers = range(math.ceil(part * len(model.spec.layers)))

    def time_on(placement: Placement) -> list[float]:
        model.place(placement)
        return [_time_prompt(model, count, layers, turn or SoleTurn()) for count in rows]

    model.place(best := fastest(candidates, time_on))
    return best.threads


def fastest(
    candidates: Sequence[Placement], time_on: Callable[[Placement], Sequence[float]]
) -> Placement:
    """The first candidate that is nearly the best, by the geometric mean of its least times.

    The candidates take turns, so that a slow spell of the machine does not fall on one alone.
    """
    rounds: list[list[Sequence[float]]] = []
    while len(rounds) < 2 or (len(rounds) < ROUNDS and np.sum(rounds) < ENOUGH_SECONDS):
        rounds.append([time_on(each) for each in candidates])
    means = np.exp(np.log(np.min(rounds, axis=0)).mean(axis=1))
    for each, seconds in zip(candidates, means, strict=True):
        logger.debug("%d threads on CPUs %s: %.2f ms", each.threads, each.cpus, 1e3 * seconds)
    return candidates[int(np.argmax(means <= LEAST_GAIN * means.min()))]


def _time_prompt(model: CpuModel, rows: int, layers: range, turn: Turn) -> float:
    """Takes the device's turn, or another model's work would skew the time, and be slowed."""
    zero = np.zeros(1, np.int32)
    batch = ForwardBatch(
        tokens=np.zeros(rows, np.int32),
        starts=zero,
        counts=zero + rows,
        pages=np.arange(math.ceil(rows / PAGE_SIZE), dtype=np.int32)[None],
        samples=[()],
        scorings=[None],
        read_slots=zero,
        write_slots=np.array([-1] * (rows - 1) + [0], np.int32),
    )
    # Random, since equal rows would all go to the same few experts.
    hidden = np.random.default_rng(0).standard_normal((rows, model.columns), np.float32)
    seconds, pause = 0.0, Pause(turn.pause_word, PriorityClass.NORMAL)
    while layers:
        turn.pause_word[0] = PriorityClass.BULK
        if not turn.take(priority=0):
            continue
        try:
            start = perf_counter()
            layers = range(model.run(hidden, batch, None, layers, pause), layers.stop)
            seconds += perf_counter() - start
        finally:
            turn.release()
    return seconds
