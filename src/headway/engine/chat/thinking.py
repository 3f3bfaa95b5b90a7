"""Finds a model's thinking in its reply as the text arrives, and limits its length."""

from collections.abc import Sequence
from enum import Enum, auto

from headway.checkpoints import Tokenizer
from headway.engine.detokenizer import start_of_overlap

OPENER, CLOSER = "<think>", "</think>"


class Thinking(Enum):
    """Whether a reply is inside a thinking block, or may still open one."""

    NEVER = auto()
    MAYBE = auto()
    """The reply may begin with the opener."""
    BEGUN = auto()

    @staticmethod
    def after(prompt: str, prefill: str, *, can_think: bool) -> "Thinking":
        """The state after a prompt. Some templates open the block, or close an empty one."""
        end = prompt.rstrip()
        if not can_think or end.endswith(CLOSER) or CLOSER in prefill:
            return Thinking.NEVER
        if prefill:
            return Thinking.BEGUN if prefill.startswith(OPENER) else Thinking.NEVER
        return Thinking.BEGUN if end.endswith(OPENER) else Thinking.MAYBE


class ThinkingParser:
    """Separates thinking from the answer, and drops the line breaks around the thinking block."""

    def __init__(self, thinking: Thinking) -> None:
        self._state = thinking
        self._unread = ""
        self._at_edge = thinking is Thinking.BEGUN

    @property
    def is_thinking(self) -> bool:
        return self._state is Thinking.BEGUN

    @property
    def num_unread(self) -> int:
        """How many of the latest characters `read` has neither returned nor dropped."""
        return len(self._unread)

    def read(self, text: str, *, is_last: bool) -> tuple[str, str]:
        """Returns the text that is now known to be thinking, and that known to be answer."""
        self._unread += text
        if self._state is Thinking.MAYBE:
            if self._unread.startswith(OPENER):
                self._skip_tag(len(OPENER), Thinking.BEGUN)
            elif is_last or not OPENER.startswith(self._unread):
                self._state = Thinking.NEVER
        thought = self._thought(is_last) if self._state is Thinking.BEGUN else ""
        return thought, self._take(len(self._unread)) if self._state is Thinking.NEVER else ""

    def _thought(self, is_last: bool) -> str:
        at = self._unread.find(CLOSER)
        end = at if at >= 0 else None if is_last else start_of_overlap(self._unread, CLOSER)
        thought = self._take(len(self._unread[:end].rstrip("\n")))
        if at >= 0:
            self._skip_tag(self._unread.find(CLOSER) + len(CLOSER), Thinking.NEVER)
        return thought

    def _skip_tag(self, count: int, state: Thinking) -> None:
        self._unread, self._state, self._at_edge = self._unread[count:], state, True

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        if self._at_edge:
            taken = taken.lstrip("\n")
            self._at_edge = not taken
        return taken


class ThinkingBudget:
    """Forces the closing tag once a reply has thought for its budget of tokens.

    Its state depends only on the reply's tokens, so any engine can resume the reply.
    """

    def __init__(self, tokens: int, thinking: Thinking, tokenizer: Tokenizer) -> None:
        self._budget = tokens
        self._position = 0
        self._tokenizer = tokenizer
        self._parser = ThinkingParser(thinking)
        self._closing = tokenizer.encode(f"\n{CLOSER}", add_special_tokens=False)
        """The tokens of the closing tag that have yet to be written."""

    def follow(self, tokens: Sequence[int], start: int) -> None:
        """Catches up with the reply, which is `tokens` from `start` on."""
        for token in tokens[start + self._position :]:
            if token == self._due():
                del self._closing[0]
            self._position += 1
            if token not in self._tokenizer.special_tokens:
                text = self._tokenizer.token_bytes(token).decode(errors="replace")
                self._parser.read(text, is_last=False)

    def narrow(self, allowed: bytes | None) -> bytes | None:
        """Narrows a grammar's mask to the next closing token, once that mask allows the token."""
        if (token := self._due()) is None:
            return allowed
        byte, bit = token // 8, 1 << token % 8
        if allowed and not allowed[byte] & bit:
            return allowed
        only = bytearray(self._tokenizer.num_tokens // 8 + 1)
        only[byte] = bit
        return bytes(only)

    def _due(self) -> int | None:
        is_spent = self._position >= self._budget and self._parser.is_thinking
        return self._closing[0] if is_spent and self._closing else None
