"""What an engine asks of a backend: index arrays in, sampled tokens and logprobs out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from headway.backends.sampling import Sampling, TokenLogprobs
from headway.scheduling.tokens.limits import BackendCapacity

Indices = NDArray[np.int32]
Activations = NDArray[np.float32]
"""(rows, width) the residual stream between two layers. A backend may pad it with zeros."""


@dataclass(slots=True)
class SampleRequest:
    """Asks for the token that follows a sequence's last row."""

    sampling: Sampling
    history: Sequence[int]
    """The prompt and the output so far. Its length is the position of the token to draw, and is all
    that is read unless the sampling adjusts logits."""
    prompt_len: int
    logprobs: int | None
    """How many of the likeliest tokens to report beside the drawn one. None asks for nothing."""
    allowed: bytes | None = None
    """A bit for each token that may be drawn, from the lowest bit of the first byte on."""


@dataclass(frozen=True, slots=True)
class Scoring:
    """Asks for the logprobs of known tokens: `targets[i]` follows the sequence's i-th row."""

    targets: Sequence[int]
    logprobs: int
    """How many of the likeliest tokens to report beside each target."""


@dataclass(slots=True)
class ForwardBatch:
    """The rows of one step, grouped by sequence. A row is one token at one position."""

    tokens: Indices  # (rows,)
    starts: Indices  # (sequences,) the position of each sequence's first row
    counts: Indices  # (sequences,) how many rows each has
    pages: Indices  # (sequences, width) each sequence's KV pages in order, padded with zeros
    draws: Sequence[SampleRequest | None]  # (sequences,)
    scorings: Sequence[Scoring | None]  # (sequences,)
    hidden: Activations | None = None
    """For a backend without the model's first layer: what the one before it gave."""

    def only(self, sequences: Sequence[int]) -> "ForwardBatch":
        """These sequences, given by ascending index."""
        kept = np.zeros(len(self.counts), bool)
        kept[list(sequences)] = True
        rows = np.repeat(kept, self.counts)
        return ForwardBatch(
            self.tokens[rows],
            self.starts[kept],
            self.counts[kept],
            self.pages[kept],
            [self.draws[index] for index in sequences],
            [self.scorings[index] for index in sequences],
            None if self.hidden is None else self.hidden[rows],
        )


@dataclass(slots=True)
class SequenceResult:
    """What a step found for one sequence."""

    token: int | None = None
    logprobs: TokenLogprobs | None = None
    scores: Sequence[TokenLogprobs] = ()
    """One entry for each target of the sequence's `Scoring`."""
    finite: bool = True
    """False if the model's output held NaN or infinity. The other fields then mean nothing."""


@dataclass(frozen=True, slots=True)
class Pause:
    """Tells a pass to stop between layers once `word[0] < below`. Any thread may write the word."""

    word: Indices  # (1,)
    below: int


def is_due(pause: Pause | None) -> bool:
    return pause is not None and bool(pause.word[0] < pause.below)


class ForwardPass(Protocol):
    """One batch on its way through the layers. It owns its activations."""

    def advance(self, pause: Pause | None) -> bool:
        """Runs the remaining layers, and returns whether all have run.

        A backend that cannot pause ignores `pause`, or stops and later starts its work again.
        """

    def keep(self, sequences: Sequence[int]) -> None:
        """Drops the rows of all but these sequences, given by ascending index, while paused."""

    def results(self) -> list[SequenceResult]:
        """One result for each sequence. Called once, straight after the last layer has run."""

    def activations(self) -> Activations:
        """Called in place of `results` if the backend lacks the model's last layer."""


class ModelBackend(Protocol):
    """A checkpoint's layers on a device, with their KV cache. One thread at a time may use it."""

    @property
    def capacity(self) -> BackendCapacity: ...

    @property
    def description(self) -> str:
        """The device in a few words, for the start-up line: "2 cores, AVX2"."""

    def begin(self, batch: ForwardBatch) -> ForwardPass: ...


@dataclass(frozen=True)
class BackendOptions:
    max_model_len: int
    max_num_seqs: int
    kv_cache_memory: int | None
    """In bytes. None leaves the size to the backend."""
    num_tokens: int
    """Only ids below this may be drawn: a model's vocabulary is often padded."""
    unused_tokens: Sequence[int] = ()
    """Ids below `num_tokens` that the tokenizer lacks. They may not be drawn either."""
