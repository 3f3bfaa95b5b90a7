"""What the token scheduler works within: the device's capacity and the operator's policy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class BackendCapacity:
    """What a backend can hold and do. `CacheLayout.divide` sizes its pools."""

    num_pages: int
    """In the pool for full attention."""
    page_size: int
    max_step_rows: int
    """The most tokens in one step. At least `max_num_seqs`."""
    can_pause: bool
    """Whether a step can stop between layers and resume later."""
    can_truncate: bool = True
    """Whether a sequence that lost its last pages can go on from those before."""
    can_share_prefixes: bool = True
    """Whether one sequence can read pages that another wrote. Like `can_truncate`, it must be true
    of a backend with window pages or state slots."""
    can_piggyback: bool = True
    """Whether worse work can join a step without costing it a second pass through the model."""
    max_step_samples: int = 0
    """The most tokens that a step with drafts may sample. 0 if the backend cannot verify drafts."""
    has_draft_head: bool = False
    """Whether a step can also guess the tokens after those that it samples."""
    is_batch_invariant: bool = True
    """Whether a row's result is the same in any step, so that drafts cannot change a reply."""
    window: int = 0
    """The widest sliding window, or 0 if there is no pool of window pages."""
    num_window_pages: int = 0
    num_state_slots: int = 0
    """In the pool for recurrent state: 0, or at least 2."""

    @property
    def window_pages_per_sequence(self) -> int:
        """The most that a sequence holds: a window, and a step that starts inside a page."""
        return 1 + sum(-(-(n - 1) // self.page_size) for n in (self.window, self.max_step_rows))

    @property
    def num_tokens(self) -> int:
        """The longest sequence that fits."""
        if self.window and self.num_window_pages < self.window_pages_per_sequence:
            return min(self.num_pages, self.num_window_pages) * self.page_size
        return self.num_pages * self.page_size

    @property
    def spare_slots(self) -> int:
        """The state slots that a full batch leaves. Two let a starved sequence take its turn, and
        more let a chat keep its snapshots beside bulk work."""
        return max(2, min(8, self.num_state_slots // 3))

    def max_running(self, max_num_seqs: int) -> int:
        """Each running sequence takes two state slots."""
        if not self.num_state_slots:
            return max_num_seqs
        return min(max_num_seqs, max(1, (self.num_state_slots - self.spare_slots) // 2))

    @staticmethod
    def of_stages(stages: Sequence["BackendCapacity"]) -> "BackendCapacity":
        """Stages share page numbers, so each of a split model's pools is the smallest stage's."""
        return replace(
            stages[0],
            num_pages=min(stage.num_pages for stage in stages),
            max_step_rows=min(stage.max_step_rows for stage in stages),
            can_pause=all(stage.can_pause for stage in stages),
            max_step_samples=min(stage.max_step_samples for stage in stages),
            has_draft_head=any(stage.has_draft_head for stage in stages),
            is_batch_invariant=all(stage.is_batch_invariant for stage in stages),
            window=max(stage.window for stage in stages),
            # A stage with no layers of a kind has no such pool.
            num_window_pages=min(filter(None, (s.num_window_pages for s in stages)), default=0),
            num_state_slots=min(filter(None, (s.num_state_slots for s in stages)), default=0),
        )


@dataclass(frozen=True)
class SchedulerPolicy:
    max_num_seqs: int
    max_slowdown: float = 1.05
    """How much worse work may lengthen a better class's decode step."""
    starvation_seconds: float = 10.0
    starvation_share: float = 0.05
    """The part of the time that goes to priorities unserved for `starvation_seconds`."""
