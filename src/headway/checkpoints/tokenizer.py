"""Text to token ids and back."""

import json
from collections.abc import Iterable
from pathlib import Path

import tokenizers

from headway.checkpoints.source import damaged
from headway.checkpoints.spelling import read_spelling
from headway.exceptions import CheckpointError

_MARKUP = {"<think>", "</think>", "<tool_call>", "</tool_call>"}
"""A reply is read by these, so they stay in its text even where a tokenizer calls them special."""


class Tokenizer:
    """A vocabulary, as far as a model with `vocab_size` rows can use it. Thread-safe."""

    def __init__(self, inner: tokenizers.Tokenizer, vocab_size: int) -> None:
        self._inner = inner
        added = self._inner.get_added_tokens_decoder()
        self._added = frozenset(added)
        self._spelling = read_spelling(self._inner.decoder)
        # Filled as tokens come up: all of a large vocabulary would cost a second and 30 MB.
        self._bytes: dict[int, bytes] = {}

        self.special_tokens: frozenset[int] = frozenset(
            i for i in added if added[i].special and added[i].content not in _MARKUP
        )
        self.num_tokens: int = vocab_size
        """One more than the highest id that both the tokenizer and the model have."""
        while self.num_tokens and self._inner.id_to_token(self.num_tokens - 1) is None:
            self.num_tokens -= 1
        self.unused_tokens: tuple[int, ...] = tuple(
            i for i in range(self.num_tokens) if self._inner.id_to_token(i) is None
        )
        """The ids below `num_tokens` that stand for nothing."""

    @property
    def strips_leading_space(self) -> bool:
        """Whether encoding puts a space before a text, which decoding takes off again."""
        return self._spelling.strips_leading_space

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL and skips working out offsets.
        (encoding,) = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Bytes that are not UTF-8 become U+FFFD, just as when a reply is streamed."""
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.strips_leading_space else text

    def token_bytes(self, token: int) -> bytes:
        """The token's exact bytes, which may be part of a character. Empty for an unknown id."""
        data = self._bytes.get(token)
        if data is None:
            if not 0 <= token < self.num_tokens:
                return b""
            data = self._bytes[token] = self._spell(token)
        return data

    def all_token_bytes(self) -> list[bytes]:
        return list(map(self._spell, range(self.num_tokens)))

    def token_id(self, piece: str) -> int | None:
        """The id of a token as the vocabulary writes it, such as "<|im_end|>"."""
        token: int | None = self._inner.token_to_id(piece)
        return token

    def _spell(self, token: int) -> bytes:
        piece = self._inner.id_to_token(token) or ""
        return self._spelling.to_bytes(piece, added=token in self._added)


def load_tokenizer(path: Path, vocab_size: int) -> tokenizers.Tokenizer:
    data = path.read_bytes()
    try:
        tokenizer = tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data)))
    except Exception as error:  # the library raises nothing narrower
        raise damaged(path, error) from error
    if not (size := tokenizer.get_vocab_size(with_added_tokens=False)):
        raise damaged(path, "it has no tokens")
    if size > vocab_size:
        raise CheckpointError(
            f"tokenizer.json has {size} tokens and the model only {vocab_size}; check that "
            "they belong together"
        )
    # Files keep these settings from training, where they would cut or pad a prompt unseen.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
