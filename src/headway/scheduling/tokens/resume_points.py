"""Chooses the boundaries at which a sequence's windows and recurrent state stay in the cache."""

from dataclasses import dataclass, field

from headway.scheduling.tokens.sequence import Sequence

FALLBACK_DISTANCES = (64, 256, 1024, 4096, 16_384)
"""In tokens before a prompt's end. A prompt with another ending that nothing foretold, such as a
new question about the same document, computes at most four times that ending, or 64 tokens."""
MIN_SAVED_PAGES = 4
"""A snapshot that saves fewer is not worth its memory until a conversation has gone on."""


@dataclass(slots=True)
class ResumePoints:
    """The boundaries that later prompts, or the sequence itself, may resume from. 0 is none.

    The first three are those of the sequence's `ReuseHints`.
    """

    new_chat: int
    edit: int
    next_turn: int
    prompt_end: int
    """Serves a retry, or a next turn that spells the reply differently."""
    fallbacks: tuple[int, ...]
    """Where to take expendable snapshots."""
    branch: int = 0
    """Where its prompt leaves the cached pages, as at the end of a prefix that many share."""
    truncations: tuple[int, ...] = ()
    """The lowest and the latest boundary that preemption has cut its pages to. It pins the state
    there, or the better work that cuts it could also evict all of its progress, time after time."""
    is_next_turn: bool = False
    """Whether it carries on an earlier sequence's conversation, so that its branch is its own."""
    earlier_edits: set[int] = field(default_factory=set)
    """The `edit` of some earlier turns. They are not renewed, so they are evicted first."""

    @staticmethod
    def of(sequence: Sequence, page_size: int) -> "ResumePoints":
        end, hints = sequence.prompt_len - 1, sequence.hints  # a prompt's last row is never cached
        positions = hints.new_chat, hints.edit, hints.next_turn, end
        new_chat, edit, next_turn, prompt_end = (min(at, end) // page_size for at in positions)
        fallbacks = tuple((end - far) // page_size for far in FALLBACK_DISTANCES if far < end)
        return ResumePoints(new_chat, edit, next_turn, prompt_end, fallbacks)

    @property
    def by_worth(self) -> tuple[int, ...]:
        """Those to retain, the most useful first."""
        likely = self.new_chat, self.next_turn, self.branch, self.prompt_end, self.edit
        return *self.truncations, *likely

    @property
    def shared(self) -> set[int]:
        """Those that serve other conversations, so that no next turn supersedes them."""
        return {self.new_chat} if self.is_next_turn else {self.new_chat, self.branch}

    def saves_little(self, boundary: int) -> bool:
        """Whether a snapshot there is just past what the cache had, in what may be a one-off."""
        return not self.is_next_turn and self.branch < boundary < self.branch + MIN_SAVED_PAGES
