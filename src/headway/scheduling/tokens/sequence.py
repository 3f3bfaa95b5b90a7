"""A request as the token scheduler sees it: token ids, a status and KV pages."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from hashlib import blake2b
from typing import NamedTuple

from headway.urgency import PriorityClass, Urgency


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


class ReuseHints(NamedTuple):
    """How many of a chat prompt's tokens the prompts that may follow it will share, or 0.

    Sliding windows and recurrent state resume only where they were kept, so they are kept there.
    """

    new_chat: int = 0
    """Another chat with the same system prompt and tools."""
    edit: int = 0
    """This chat, with the user's last message changed."""
    next_turn: int = 0
    """This chat, once the user has spoken again."""
    keeps_reply: bool = True
    """False if no later prompt will hold the reply as it is generated."""


NO_HINTS = ReuseHints()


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
    hints: ReuseHints = NO_HINTS
    drafts: tuple[int, ...] = ()
    """A guess at the tokens that follow `tokens`. Its next decode verifies as many as pay."""
    draft_chances: tuple[float, ...] = ()
    """For each draft, the chance that it and all before it are accepted."""
    status: Status = Status.WAITING
    prompt_len: int = field(init=False)

    computed: int = 0
    """How many of its tokens the KV cache has the state of, as of the last ended step."""
    max_computed: int = 0
    """The most that `computed` has ever been. Preemption can lower `computed`."""
    cached_tokens: int = 0
    """How many of its prompt's tokens it never had to compute."""
    pages: list[int] = field(default_factory=list)
    """Its pages in the pool for full attention."""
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
        return len(self.tokens) == self.computed + 1 > self.prompt_len

    @property
    def is_bulk(self) -> bool:
        return self.urgency.priority_class is PriorityClass.BULK

    def advance_to(self, computed: int) -> None:
        self.computed = computed
        self.max_computed = max(self.max_computed, computed)

    def page_hash(self, index: int, page_size: int) -> bytes:
        """A key for all that decides the state up to the end of a page. It cannot be forged."""
        hashes = self.page_hashes
        while len(hashes) <= index:
            start = len(hashes) * page_size
            tokens = array("i", self.tokens[start : start + page_size]).tobytes()
            content = (hashes[-1] if hashes else b"") + tokens + self._extra_keys(start)
            hashes.append(blake2b(content, digest_size=24).digest())
        return hashes[index]

    def _extra_keys(self, start: int) -> bytes:
        """Whatever besides tokens must match for two sequences to share the page at `start`.

        Later pages' hashes cover earlier ones, so a key goes in the first page that it affects.
        """
        return b"" if start else blake2b(ascii(self.urgency.tenant).encode()).digest()
