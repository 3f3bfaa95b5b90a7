"""What passes between a grammar's worker and the process that uses it, and the worker's limits."""

import pickle
from collections.abc import Mapping, Sequence
from struct import Struct
from typing import NamedTuple

WORKER_BYTES = 512 * 2**20
STACK_BYTES = 8 * 2**20

START = 0
"""The key of the place where every reply begins."""


class Compile(NamedTuple):
    source: str
    """From `source_of`."""
    seconds: float
    mask_seconds: float
    niceness: int
    later_niceness: int
    """Once it has compiled."""


class Question(NamedTuple):
    tokens: Mapping[int, Sequence[int]]
    """By a reply's key: its tokens since the last question."""
    ended: Sequence[int]
    seconds: float
    """After this long the worker answers with what it has, and keeps the other tokens."""
    compile: Compile | None
    """In a worker's first question."""


class Place(NamedTuple):
    """Where a reply stands in its grammar."""

    allowed: bytes = b""
    """A bit for each token that may come next, the lowest id first."""
    is_complete: bool = False
    """Whether nothing more may follow."""
    problem: str | None = None
    """Why the grammar cannot be followed from here."""


class Answer(NamedTuple):
    places: Mapping[int, Place]
    seconds: float
    memory: int
    """The most bytes that the worker has added to those that it began with."""


class Overrun(NamedTuple):
    """From the launcher, in place of an answer: the worker passed a limit, and has died."""

    signal: int


HEADER = Struct("!I")


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data
