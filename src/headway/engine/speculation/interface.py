"""What an engine asks of the drafters that run on its own thread."""

from collections.abc import Collection, Mapping
from typing import Protocol

from headway.engine.messages import Request
from headway.scheduling.tokens.drafts import Draft
from headway.scheduling.tokens.sequence import Sequence


class Drafter(Protocol):
    """A source of drafts that costs next to nothing, and so is asked after most steps.

    A wrong guess costs time, and never changes the reply. The engine drops a draft from its first
    id that the tokenizer lacks, which is never sampled and may have no embedding.
    """

    def propose(self, request: Request, sequence: Sequence, limit: int) -> Draft | None:
        """Guesses up to `limit` tokens that follow `sequence.tokens`, which only ever grow."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended. It may be one that the drafter has never seen."""


class StepwiseDrafter(Protocol):
    """A source whose every token takes time on the device, so the scheduler weighs each pass.

    Before a step the engine starts an empty `Draft` for each decode of the leading class that has
    no strong one. It calls `extend` with those that are worth another token, again and again. The
    drafts follow `sequence.tokens`, which may have grown by any number since the last round.
    """

    source: str

    def add(self, request: Request, sequence: Sequence) -> None:
        """A sequence has been queued. Thousands may be, so this should only note it."""

    def catch_up(self, sequences: Collection[Sequence], saving: float) -> None:
        """May spend a short pass on those that are not ready, if that is likely to pay.

        Once a sequence is ready, each of its tokens is expected to take `saving` seconds less.
        That is 0 if the round will have no drafts.
        """

    def is_ready(self, sequence: Sequence) -> bool:
        """Whether it has computed nearly all of the sequence's tokens, so that it can draft."""

    def seconds(self, drafts: Mapping[Sequence, Draft]) -> float:
        """What `extend` is expected to take."""

    def extend(self, drafts: Mapping[Sequence, Draft]) -> None:
        """Appends one token to each draft, in one pass that gives way to a better class.

        A draft that it leaves as it was, for want of memory or time, is complete for this step.
        """

    def end_round(self) -> None:
        """Gives back the device, which it keeps from a round's first pass. If each pass took a turn
        of its own, each would wait for a step of any model that shares the device."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended."""

    def trim_memory(self) -> bool:
        """Gives back some memory that an idle engine does not need, if it has any."""
