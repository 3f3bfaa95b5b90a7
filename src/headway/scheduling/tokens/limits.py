"""What the token scheduler works within: the device's capacity and the operator's policy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BackendCapacity:
    """What a backend can hold and do. `CacheLayout.divide` sizes its pools."""

    num_pages: int
    """In the pool for full attention."""
    page_size: int
    """Tokens in a KV page."""
    max_step_rows: int
    """The most tokens in one step. At least `max_num_seqs`."""
    can_pause: bool
    """Whether a step can stop between layers and resume later."""
    can_truncate: bool = True
    """Whether a sequence that lost its last pages can go on from those before."""
    can_share_prefixes: bool = True
    """Whether one sequence can read pages that another wrote."""
    can_piggyback: bool = True
    """Whether worse work can join a step without costing it a second pass through the model."""
    max_step_samples: int = 0
    """The most tokens that a step with drafts may sample. 0 if the backend cannot verify drafts."""
    window: int = 0
    """The widest sliding window, or 0 if there is no pool of window pages."""
    num_window_pages: int = 0
    num_state_slots: int = 0
    """In the pool for recurrent state: 0, or at least 2."""

    @property
    def num_tokens(self) -> int:
        """The longest sequence that fits."""
        # A window that starts and ends inside a page touches two pages more than it fills.
        sliding = (self.window + self.max_step_rows) // self.page_size + 3
        if self.window and self.num_window_pages < sliding:
            return min(self.num_pages, self.num_window_pages) * self.page_size
        return self.num_pages * self.page_size


@dataclass(frozen=True)
class SchedulerPolicy:
    max_num_seqs: int
    max_slowdown: float = 1.05
    """How much worse work may lengthen a better class's decode step."""
    starvation_seconds: float = 10.0
    starvation_share: float = 0.05
    """The part of the time that goes to priorities unserved for `starvation_seconds`."""
