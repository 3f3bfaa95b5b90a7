"""Tokenises a chat's prompt in pieces, so that its next turn tokenises only what is new."""

import threading
from array import array
from collections import OrderedDict

from headway.checkpoints import Tokenizer
from headway.checkpoints.control_tokens import ControlTokens

MAX_CACHED_CHARACTERS = 2**23
"""About twenty chats of 100,000 tokens."""
MIN_PIECE_LENGTH = 4096
"""In characters. Each call to the tokenizer gives up the GIL, and beside a bulk request's thread
it takes milliseconds to get that back. So a piece is long, though a message may be short."""

_Key = tuple[str, str, tuple[int, ...]]
"""A tenant, a piece's text, and where in that text its control tokens begin."""


class PromptEncoder:
    """A piece ends before a control token, at a place that no later text changes. Thread-safe."""

    def __init__(self, tokenizer: Tokenizer, control: ControlTokens) -> None:
        self._tokenizer = tokenizer
        self._control = control
        self._cache = OrderedDict[_Key, "array[int]"]()
        """The least recently used piece comes first."""
        self._num_characters = 0
        self._lock = threading.Lock()

    def encode(self, text: str, trusted: str, tenant: str | None) -> list[int]:
        """Encodes `text`, with control tokens only at the positions where `trusted` has them.

        Only the same tenant reuses a piece, or the time taken would tell what others have sent.
        Without a tenant, nothing is kept.
        """
        if tenant is None:
            return self._encode(text, trusted)
        tokens: list[int] = []
        start = 0
        for end in self._control.cuts(trusted):
            if end - start >= MIN_PIECE_LENGTH:
                tokens += self._cached(tenant, text[start:end], trusted[start:end])
                start = end
        return tokens + self._encode(text[start:], trusted[start:])

    def _encode(self, text: str, trusted: str) -> list[int]:
        control = self._control
        if text == trusted or control.starts(text) == control.starts(trusted):
            # The template writes every special token that it wants, BOS included.
            tokens = self._tokenizer.encode(text, add_special_tokens=False)
            if not control.has_normalized_token(text, tokens):
                return tokens
        return control.encode(text, trusted)

    def _cached(self, tenant: str, text: str, trusted: str) -> "array[int]":
        key = tenant, text, self._control.starts(trusted)
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        tokens = array("i", self._encode(text, trusted))
        with self._lock:
            if key not in self._cache:
                self._cache[key] = tokens
                self._num_characters += len(text)
            while self._num_characters > MAX_CACHED_CHARACTERS:
                (_, evicted, _), _ = self._cache.popitem(last=False)
                self._num_characters -= len(evicted)
        return tokens
