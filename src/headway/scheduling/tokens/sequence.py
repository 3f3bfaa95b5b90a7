"""A request as the token scheduler sees it: token ids, a status and KV pages."""

from dataclasses import dataclass, field
from enum import Enum, auto

from headway.urgency import Urgency


class Status(Enum):
    WAITING = auto()
    """Has not had a slot yet."""
    RUNNING = auto()
    PREEMPTED = auto()
    """Gave up its slot, and waits for another. It has lost no output."""
    COMPLETED = auto()
    ABORTED = auto()
    FAILED = auto()
    """Its deadline passed, it was shed, or the model could not finish it."""


@dataclass(slots=True, eq=False)
class Sequence:
    id: str
    tokens: list[int]
    """The prompt, then the output so far."""
    urgency: Urgency
    scores_prompt: bool = False
    """Whether its prompt's logprobs are wanted, which a cached prefix would not give."""
    awaits_mask: bool = False
    """While its grammar works out which tokens may come next, it joins no step."""
    status: Status = Status.WAITING
    prompt_len: int = field(init=False)

    computed: int = 0
    """How many of its tokens have their keys and values in `pages`, as of the last ended step."""
    cached_tokens: int = 0
    """How many of its prompt's tokens it never had to compute."""
    reached: int = 0
    """The most that `computed` has ever been."""
    pages: list[int] = field(default_factory=list)
    page_hashes: list[bytes] = field(default_factory=list)
    """The prefix cache's keys for its first full pages, as far as they have been needed."""

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)

    @property
    def remaining(self) -> int:
        """The rows to compute before its next token. 1 while it decodes."""
        return len(self.tokens) - self.computed

    @property
    def is_decoding(self) -> bool:
        return self.remaining == 1 and len(self.tokens) > self.prompt_len

    def advance_to(self, computed: int) -> None:
        self.computed = computed
        self.reached = max(self.reached, computed)
