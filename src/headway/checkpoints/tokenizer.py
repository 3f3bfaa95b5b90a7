"""Text to token ids and back."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import tokenizers

from headway.checkpoints.control_tokens import ControlTokens
from headway.checkpoints.token_bytes import read_token_decoder
from headway.checkpoints.tokenizer_config import TokenizerConfig, apply_config, read_tokenizer_file
from headway.models.reply_formats import reply_markers


class TextEncoder:
    """The half of a tokenizer that an encoder needs. Thread-safe and picklable."""

    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        # Files keep these settings from training, and they would silently cut or pad a text.
        inner.no_truncation()
        inner.no_padding()
        self._inner = inner
        self._splits_special: bool = inner.encode_special_tokens

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._inner.encode_special_tokens = self._splits_special  # the library does not pickle it

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL and computes no offsets. With one text
        # it avoids the library's thread pool, where urgent texts would queue behind bulk ones.
        (encoding,) = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def control_tokens(self, is_control: Callable[[int, str], bool]) -> ControlTokens:
        """The special tokens, and the other added ones that `is_control` picks by id and text."""
        tokens = {
            i: token
            for i, token in self._inner.get_added_tokens_decoder().items()
            if (not self._splits_special if token.special else is_control(i, token.content))
        }
        return ControlTokens(self._inner, tokens)


class Tokenizer(TextEncoder):
    """Encodes and decodes text for a language model whose embedding has `vocab_size` rows."""

    def __init__(self, inner: tokenizers.Tokenizer, vocab_size: int) -> None:
        super().__init__(inner)
        added = self._inner.get_added_tokens_decoder()
        self._added = frozenset(added)
        self._decoder = read_token_decoder(self._inner.decoder)
        self.strips_leading_space = self._decoder.strips_leading_space
        """Whether encoding puts a space before a text, which decoding takes off again."""
        # Filled on demand, because all of a large vocabulary would cost a second and 30 MB.
        self._bytes: dict[int, bytes] = {}

        self.reply_markers = reply_markers({token.content for token in added.values()})
        """Replies are parsed by these, so they stay in the text even if they are marked special."""
        self.special_tokens: frozenset[int] = frozenset(
            i for i in added if added[i].special and added[i].content not in self.reply_markers
        )
        self.num_tokens: int = vocab_size
        """One more than the highest id that both the tokenizer and the model have."""
        while self.num_tokens and self._inner.id_to_token(self.num_tokens - 1) is None:
            self.num_tokens -= 1
        self.unused_tokens: tuple[int, ...] = tuple(
            i for i in range(self.num_tokens) if self._inner.id_to_token(i) is None
        )
        """The ids below `num_tokens` that have no token."""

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
            data = self._bytes[token] = self._read_bytes(token)
        return data

    def all_token_bytes(self) -> list[bytes]:
        return list(map(self._read_bytes, range(self.num_tokens)))

    def token_id(self, piece: str) -> int | None:
        """The id of a token as the vocabulary writes it, such as "<|im_end|>"."""
        token: int | None = self._inner.token_to_id(piece)
        return token

    def _read_bytes(self, token: int) -> bytes:
        piece = self._inner.id_to_token(token) or ""
        return self._decoder.to_bytes(piece, added=token in self._added)


def load_tokenizer(path: Path, config: TokenizerConfig, vocab_size: int) -> Tokenizer:
    file = read_tokenizer_file(path, vocab_size)
    return Tokenizer(apply_config(file, config, vocab_size), vocab_size)
