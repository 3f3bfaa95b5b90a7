"""What an engine asks of a backend, and the rules by which each sizes its cache, in bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from headway.backends.sampling import Sampling, TokenLogprobs
from headway.device.machine import gibibytes
from headway.exceptions import OutOfMemoryError
from headway.scheduling.tokens.limits import BackendCapacity

Indices = NDArray[np.int32]
Activations = NDArray[np.float32]
"""(rows, columns) what passes between two layers: the residual streams, and then any per-layer
vectors. A backend may pad each stream with zeros."""


@dataclass(slots=True)
class SampleRequest:
    """Asks for the token that follows one row."""

    sampling: Sampling
    history: Sequence[int]
    """The tokens up to and including that row's. Its length is the position to sample, and is all
    that is read unless the sampling adjusts logits."""
    prompt_len: int
    logprobs: int | None
    """How many of the likeliest tokens to report beside the sampled one. None asks for nothing."""
    allowed: bytes | None = None
    """A bit for each token that may be sampled, from the lowest bit of the first byte on."""


@dataclass(frozen=True, slots=True)
class Scoring:
    """Asks for the logprobs of known tokens: `targets[i]` follows the sequence's i-th row."""

    targets: Sequence[int]
    logprobs: int
    """How many of the likeliest tokens to report beside each target."""


class DraftRequest(NamedTuple):
    """Asks the model's draft head to guess the tokens that follow a sequence's new ones."""

    most: int
    """The sequence's `pages` must cover this many positions past its rows."""
    min_probability: float
    """The head stops once the product of its drafts' probabilities is below this."""
    num_tokens: int
    """The head need score only the ids below this."""


@dataclass(slots=True)
class ForwardBatch:
    """The rows of one step, grouped by sequence. A row is one token at one position.

    There is a table for each pool in the model's `BackendCapacity`, and None for the others. A
    stage ignores the tables that none of its layers use.
    """

    tokens: Indices  # (rows,)
    starts: Indices  # (sequences,) the position of each sequence's first row
    counts: Indices  # (sequences,) how many rows each has
    pages: Indices
    """(sequences, width) Position p lies in page `pages[i, p // page_size]`. Padded with zeros."""
    samples: Sequence[Sequence[SampleRequest]]
    """(sequences,) One request for each of the sequence's last rows that is sampled: none inside a
    prompt, one at its end or for a decode, and one more for each draft."""
    scorings: Sequence[Scoring | None]  # (sequences,)
    hidden: Activations | None = None
    """For a backend without the model's first layer: what the stage before it gave."""
    window_pages: Indices | None = None
    """Like `pages`, for sliding layers. Pages that lie wholly before the window of a sequence's
    first row may have been freed. Their entries are zero, and must not affect the result."""
    read_slots: Indices | None = None
    """(sequences,) The slot with each sequence's recurrent state before its first row. The step
    never writes it. A sequence that starts at position 0 ignores it, and starts from zeros."""
    write_slots: Indices | None = None
    """(rows,) The slot in which to store the recurrent state after each row, or -1. A sequence's
    last row always has one. Other rows have one for a snapshot, or if a draft follows them."""
    trimmed_slots: Sequence[int] = ()
    """Free slots, in ascending order, whose memory the backend gives back to the system."""
    draft_requests: Sequence[DraftRequest | None] = ()
    """(sequences,) or empty. Only for a backend that `has_draft_head`."""

    @staticmethod
    def trimming(slots: Sequence[int]) -> "ForwardBatch":
        """A batch with no rows. It passes through every stage, in order with the other steps."""
        empty = np.empty(0, np.int32)
        return ForwardBatch(
            empty,
            empty,
            empty,
            empty.reshape(0, 0),
            [],
            [],
            read_slots=empty,
            write_slots=empty,
            trimmed_slots=slots,
        )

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
            [self.samples[index] for index in sequences],
            [self.scorings[index] for index in sequences],
            None if self.hidden is None else self.hidden[rows],
            None if self.window_pages is None else self.window_pages[kept],
            None if self.read_slots is None else self.read_slots[kept],
            None if self.write_slots is None else self.write_slots[rows],
            draft_requests=self.draft_requests and [self.draft_requests[i] for i in sequences],
        )


@dataclass(slots=True)
class SequenceOutput:
    tokens: list[int] = field(default_factory=list)
    """One for each of its `SampleRequest`s, in order, whether or not the drafts match."""
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    """One for each of `tokens`, if they were asked for."""
    scores: Sequence[TokenLogprobs] = ()
    """One for each target of the sequence's `Scoring`."""
    finite: bool = True
    """False if a row's output held NaN or infinity. `tokens` then has only those of earlier rows,
    so that a draft that is rejected anyway cannot fail its request."""
    drafts: list[int] = field(default_factory=list)
    """The draft head's guess at what follows the first of `tokens` that differs from the step's own
    drafts, or else the last. It answers the sequence's `DraftRequest`."""
    draft_probabilities: list[float] = field(default_factory=list)
    """One for each of `drafts`, by the head's own distribution."""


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

    def results(self) -> list[SequenceOutput]:
        """One for each sequence. Called once, straight after the last layer has run."""

    def activations(self) -> Activations:
        """Called in place of `results` if the backend lacks the model's last layer."""


@runtime_checkable
class DraftingPass(Protocol):
    """A `ForwardPass` of a backend that `has_draft_head`."""

    def draft(self, results: Sequence[SequenceOutput], pause: Pause | None) -> None:
        """Adds drafts to the pass's `results`, and stops for good once the pause is due."""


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
    """Only ids below this may be sampled: a model's vocabulary is often padded."""
    unused_tokens: Sequence[int] = ()
    """Ids that the tokenizer lacks or the checkpoint suppresses. They are never sampled either."""
    capacity: BackendCapacity | None = None
    """For a stage on a CPU, in place of `kv_cache_memory`: the pools that all stages share. Stages
    hold different kinds of state, so each would divide a budget differently."""
    threads: int | None = None
    """On a CPU. None leaves the number to the backend."""
    kv_cache_dtype: str = "auto"
    """Or "int8", which only a CPU is given."""


def require_memory(needed: int, available: int, advice: str) -> None:
    if needed > available:
        raise OutOfMemoryError(
            f"the model needs {gibibytes(needed)} of memory and {gibibytes(available)} is "
            f"available; free some, {advice}"
        )


def useful_pages(options: BackendOptions, page_size: int) -> int:
    """The most pages worth having: half for the running sequences, half for the prefix cache."""
    return 2 * options.max_num_seqs * -(-options.max_model_len // page_size)


def asked_pages(asked: int, page: int, left: int | None = None) -> int:
    """The pages in `kv_cache_memory`. `left` is what the weights leave, if that is known."""
    if left is not None and asked > left:
        raise OutOfMemoryError(
            f"kv_cache_memory is {gibibytes(asked)}, but only {gibibytes(max(left, 0))} is left "
            "after the weights; lower it"
        )
    if asked < page:
        raise OutOfMemoryError(
            f"kv_cache_memory is {asked:,} bytes, less than one page of {page:,}; raise it"
        )
    return asked // page
