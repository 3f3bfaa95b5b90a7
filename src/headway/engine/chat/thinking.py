"""Tells a model's thinking from its answer, as its text arrives."""

from collections.abc import Sequence
from enum import Enum, auto

from headway.checkpoints import Tokenizer
from headway.engine.detokenizer import start_of_overlap

OPENER, CLOSER = "<think>", "</think>"


class Thinking(Enum):
    NEVER = auto()
    MAYBE = auto()
    """The reply may begin with the opener."""
    BEGUN = auto()

    @staticmethod
    def after(prompt: str, prefill: str, *, can_think: bool) -> "Thinking":
        """Some templates open the thought themselves, or close an empty one to turn it off."""
        end = prompt.rstrip()
        if not can_think or end.endswith(CLOSER) or CLOSER in prefill:
            return Thinking.NEVER
        if prefill:
            return Thinking.BEGUN if prefill.startswith(OPENER) else Thinking.NEVER
        return Thinking.BEGUN if end.endswith(OPENER) else Thinking.MAYBE


class ThinkingParser:
    """The line breaks around a thought are part of neither it nor the answer."""

    def __init__(self, thinking: Thinking) -> None:
        self._state = thinking
        self._unread = ""
        self._at_edge = thinking is Thinking.BEGUN

    @property
    def is_thinking(self) -> bool:
        return self._state is Thinking.BEGUN

    def read(self, text: str, *, is_last: bool) -> tuple[str, str]:
        """What is now known to be thought, and answer."""
        self._unread += text
        if self._state is Thinking.MAYBE:
            if self._unread.startswith(OPENER):
                self._cross(len(OPENER), Thinking.BEGUN)
            elif is_last or not OPENER.startswith(self._unread):
                self._state = Thinking.NEVER
        thought = self._thought(is_last) if self._state is Thinking.BEGUN else ""
        return thought, self._take(len(self._unread)) if self._state is Thinking.NEVER else ""

    def _thought(self, is_last: bool) -> str:
        at = self._unread.find(CLOSER)
        end = at if at >= 0 else None if is_last else start_of_overlap(self._unread, CLOSER)
        thought = self._take(len(self._unread[:end].rstrip("\n")))
        if at >= 0:
            self._cross(self._unread.find(CLOSER) + len(CLOSER), Thinking.NEVER)
        return thought

    def _cross(self, count: int, state: Thinking) -> None:
        self._unread, self._state, self._at_edge = self._unread[count:], state, True

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        if self._at_edge:
            taken = taken.lstrip("\n")
            self._at_edge = not taken
        return taken


class ThinkingBudget:
    """One reply's. It goes by the reply's tokens alone, so any engine can catch up with it."""

    def __init__(self, tokens: int, thinking: Thinking, tokenizer: Tokenizer) -> None:
        self._budget = tokens
        self._position = 0
        self._tokenizer = tokenizer
        self._thoughts = ThinkingParser(thinking)
        self._closing = tokenizer.encode(f"\n{CLOSER}", add_special_tokens=False)
        """What has yet to be written of it."""

    def follow(self, tokens: Sequence[int], start: int) -> None:
        """Catches up with the reply, which is `tokens` from `start` on."""
        for token in tokens[start + self._position :]:
            self._add(token)

    def narrow(self, allowed: bytes | None) -> bytes | None:
        """From the mask of a `Guide`, which may first want a character to be finished."""
        if (token := self._due()) is None:
            return allowed
        byte, bit = token // 8, 1 << token % 8
        if allowed and not allowed[byte] & bit:
            return allowed
        only = bytearray(self._tokenizer.num_tokens // 8 + 1)
        only[byte] = bit
        return bytes(only)

    def _add(self, token: int) -> None:
        if token == self._due():
            del self._closing[0]
        self._position += 1
        if token not in self._tokenizer.special_tokens:
            text = self._tokenizer.token_bytes(token).decode(errors="replace")
            self._thoughts.read(text, is_last=False)

    def _due(self) -> int | None:
        is_spent = self._position >= self._budget and self._thoughts.is_thinking
        return self._closing[0] if is_spent and self._closing else None
