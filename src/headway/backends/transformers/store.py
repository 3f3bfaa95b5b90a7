"""What the backend asks of a way to keep the past of its sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from headway.backends.interface import Indices


@dataclass(slots=True, eq=False)
class Feed:
    """One sequence's rows in a step."""

    tokens: Indices  # (rows,)
    start: int
    pages: Indices
    """Its pages in order, perhaps with padding."""
    wanted: int
    """How many of its last rows need logits."""
    state: Any = None
    """What the store knows of the sequence beside its pages. None at position 0."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Footprint(NamedTuple):
    """In bytes, with the second copy of each state that a step holds until it ends."""

    per_token: int
    per_sequence: int


class Store(Protocol):
    footprint: Footprint
    has_states: bool
    """If not, pages hold all of a sequence's past, and so it can be truncated and shared."""

    def allocate(self, num_pages: int, page_size: int) -> None:
        """Forgets all that it held."""

    def forward(self, feeds: Sequence[Feed]) -> tuple[Tensor, list[Any]]:
        """Gives (feeds, wanted, vocab_size) logits and each feed's next state.

        The feeds are of one length. Their states are left as they were, so a pass that was given
        up, or whose step never ended, can be run again.
        """
