"""What an encoder's engine asks of a backend: whole sequences in, a vector for each out."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from headway.backends.interface import Indices, Pause
from headway.urgency import PriorityClass

Vectors = NDArray[np.float32]
"""(sequences, dimensions)"""


class EncoderPass(Protocol):
    """One batch on its way through the layers. It owns its activations."""

    def advance(self, pause: Pause | None) -> bool:
        """Runs on until the pause is due, and returns whether the batch has ended.

        A batch that is worth several full ones also stops after each one's worth.
        """

    def results(self) -> Vectors:
        """Once the batch has ended."""


class EncoderBackend(Protocol):
    """An encoder on a device. One thread at a time may use it."""

    @property
    def batch_tokens(self) -> int:
        """The most in a batch, unless it is one longer sequence."""

    @property
    def description(self) -> str:
        """The device in a few words."""

    def begin(
        self, tokens: Indices, segments: Indices, lengths: Indices, lane: PriorityClass
    ) -> EncoderPass:
        """Takes whole sequences, one after another with no padding.

        An unfinished pass of the same `lane` may not be advanced again.
        """


def positions(tokens: Indices, lengths: Indices, padding_token: int | None) -> NDArray[np.intp]:
    """Each row's place in BERT's table of positions, or with `padding_token` in RoBERTa's."""
    counted = np.ones(len(tokens), bool) if padding_token is None else tokens != padding_token
    before = counted.cumsum() - counted
    places: NDArray[np.intp] = before - before[lengths.cumsum() - lengths].repeat(lengths)
    return places if padding_token is None else padding_token + (places + 1) * counted
