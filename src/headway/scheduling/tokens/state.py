"""The kinds of state that a layer keeps for each sequence, and how they share a memory budget.

A mixer declares its state, the scheduler allocates it, and the backend stores it. Each kind has a
pool of its own. One page or slot of a pool holds the state of every layer of that kind.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from headway.scheduling.tokens.limits import BackendCapacity


def useful_slots(max_num_seqs: int) -> int:
    """The most state slots worth having. A running sequence uses two, and leaves about two
    snapshots. However few run at once, many chats may take turns."""
    return 4 * (max(max_num_seqs, 16) + 1)


@dataclass(frozen=True)
class FullKV:
    """Keys and values for every token. A sequence can resume from any position."""

    values_per_token: int
    """Keys and values together: `2 * num_kv_heads * head_dim`."""
    heads: int
    """Among how many heads they are divided. A cache of integers keeps scales for each."""


@dataclass(frozen=True)
class SlidingWindowKV:
    """Keys and values for the latest tokens. A sequence can resume wherever its window survives."""

    values_per_token: int
    heads: int
    window: int
    """How many tokens a row attends to, itself included."""


@dataclass(frozen=True)
class RecurrentState:
    """A fixed number of float32 values. A sequence can resume only from a snapshot of them."""

    values: int


LayerState = FullKV | SlidingWindowKV | RecurrentState


@dataclass(frozen=True)
class CacheLayout:
    """What one page or slot of each pool costs, for the layers that one backend runs."""

    page_size: int
    page_bytes: int
    window_page_bytes: int
    slot_bytes: int
    window: int
    """The widest window among the layers, or 0 if none slides."""

    @classmethod
    def of(
        cls, states: Iterable[LayerState], page_size: int, kv_itemsize: int, scale_bytes: int = 0
    ) -> "CacheLayout":
        """`scale_bytes` is what a token takes in each head beside its values."""
        full = sliding = recurrent = window = 0
        for state in states:
            match state:
                case FullKV():
                    full += state.values_per_token * kv_itemsize + state.heads * scale_bytes
                case SlidingWindowKV():
                    sliding += state.values_per_token * kv_itemsize + state.heads * scale_bytes
                    window = max(window, state.window)
                case RecurrentState():
                    recurrent += state.values
        return cls(page_size, full * page_size, sliding * page_size, 4 * recurrent, window)

    def bytes_for(self, pages: int, sequences: int = 1) -> int:
        """A budget in which `sequences` have their slots, and every layer has `pages` pages."""
        return pages * (self.page_bytes + self.window_page_bytes) + 2 * sequences * self.slot_bytes

    def bytes_of(self, capacity: BackendCapacity) -> int:
        """What these layers take of pools that may have been sized for a whole model."""
        pages = capacity.num_pages * self.page_bytes
        windows = capacity.num_window_pages * self.window_page_bytes
        return pages + windows + capacity.num_state_slots * self.slot_bytes

    def divide(
        self,
        budget: int,
        *,
        max_model_len: int,
        max_num_seqs: int,
        max_step_rows: int,
        max_step_samples: int,
        can_pause: bool,
    ) -> BackendCapacity:
        """Sizes the pools so that together they take at most `budget` bytes.

        State slots get up to half. Of the rest, sliding layers get half, since a short chat needs
        as many of their pages as of the others, or more to give each sequence two windows: one to
        run in and one for the prefix cache. But they never get more pages than if all layers had
        as many. Full layers get what is left, so sliding never shortens the longest sequence.
        """
        assert budget >= self.bytes_for(1)
        longest, sequences = self._pages(max_model_len), max_num_seqs + 1  # one may be preempted
        slots = self._count_slots(budget, max_num_seqs)
        budget -= slots * self.slot_bytes
        pages = even = budget // (self.page_bytes + self.window_page_bytes or budget + 1)

        two_windows = self._pages(self.window) + self._pages(max(self.window, max_step_rows)) + 2
        if not self.page_bytes:  # these pages cost nothing, and only name the prefixes of the rest
            pages = longest * (even // two_windows if self.window else slots)
        elif self.window:
            sliding_bytes = max(budget // 2, sequences * two_windows * self.window_page_bytes)
            pages = (budget - sliding_bytes) // self.page_bytes
        pages = max(even, min(pages, 2 * max_num_seqs * longest))
        left = budget - pages * self.page_bytes
        return BackendCapacity(
            pages,
            self.page_size,
            max_step_rows,
            can_pause,
            max_step_samples=max_step_samples,
            window=self.window,
            num_window_pages=min(left // self.window_page_bytes, pages) if self.window else 0,
            num_state_slots=slots,
        )

    def _count_slots(self, budget: int, max_num_seqs: int) -> int:
        if not self.slot_bytes:
            return 0
        one_page = self.bytes_for(1, sequences=0)
        share = min(budget // 2, budget - one_page) if one_page else budget
        return max(2, min(share // self.slot_bytes, useful_slots(max_num_seqs)))

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
