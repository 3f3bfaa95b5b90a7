"""Ends a thought that has had its share of tokens."""

from collections.abc import Sequence

from headway.checkpoints import Tokenizer
from headway.engine.chat.thinking import CLOSER, Thinking, ThoughtReader


class ThoughtBudget:
    """One reply's. It goes by the reply's tokens alone, so any engine can catch up with it."""

    def __init__(self, tokens: int, thinking: Thinking, tokenizer: Tokenizer) -> None:
        self._budget = tokens
        self._position = 0
        self._tokenizer = tokenizer
        self._thoughts = ThoughtReader(thinking)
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
