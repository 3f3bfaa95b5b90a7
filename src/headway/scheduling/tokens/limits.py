"""What the token scheduler works within: the device's capacity and the operator's policy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BackendCapacity:
    """What a backend can hold and do."""

    num_pages: int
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

    @property
    def num_tokens(self) -> int:
        return self.num_pages * self.page_size


@dataclass(frozen=True)
class SchedulerPolicy:
    max_num_seqs: int
    max_slowdown: float = 1.05
    """How much worse work may lengthen a better class's decode step."""
    starvation_seconds: float = 10.0
    starvation_share: float = 0.05
    """The part of the time that goes to priorities unserved for `starvation_seconds`."""
