"""Text to token ids, and the special tokens that go around one text or a pair."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import tokenizers
from tokenizers import normalizers

from headway.checkpoints.source import damaged
from headway.checkpoints.tokenizer import load_tokenizer
from headway.exceptions import CheckpointError


@dataclass(frozen=True)
class _Piece:
    text: int | None  # which of the texts stands here, if one does
    special_tokens: tuple[int, ...]
    segment: int


@dataclass(frozen=True)
class Frame:
    """Where a tokenizer puts its special tokens, and which segment each part is in."""

    pieces: tuple[_Piece, ...]

    @property
    def num_special(self) -> int:
        return sum(len(piece.special_tokens) for piece in self.pieces)

    def around(self, *texts: Sequence[int]) -> tuple[list[int], list[int]]:
        """A whole sequence's tokens, and the segment of each."""
        tokens: list[int] = []
        segments: list[int] = []
        for piece in self.pieces:
            part = piece.special_tokens if piece.text is None else texts[piece.text]
            tokens += part
            segments += [piece.segment] * len(part)
        return tokens, segments


class EncoderTokenizer:
    """Thread-safe and picklable."""

    def __init__(
        self,
        path: Path,
        vocab_size: int,
        *,
        lowercase: bool,
        is_pair: bool = False,
        has_segments: bool = False,
    ) -> None:
        self._inner = inner = load_tokenizer(path, vocab_size)
        if max(inner.get_added_tokens_decoder(), default=0) >= vocab_size:
            raise CheckpointError(
                "tokenizer.json has added tokens that the model lacks; check that they belong "
                "together"
            )
        if lowercase:
            own = [inner.normalizer] if inner.normalizer else []
            inner.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])

        sample = inner.encode("a", "a" if is_pair else None)
        self.frame = _find_frame(sample, has_segments=has_segments)
        """For one text in an embedder, and for a query and a document in a reranker."""
        slots = sum(piece.text is not None for piece in self.frame.pieces)
        if slots != 1 + is_pair:
            raise damaged(path, "it does not give each text one place in a sequence")

    def encode(self, text: str) -> list[int]:
        """With no special tokens around it."""
        # The batch call releases the GIL. With one text it stays off the library's own threads,
        # where urgent texts would queue behind bulk ones.
        (encoding,) = self._inner.encode_batch_fast([text], add_special_tokens=False)
        ids: list[int] = encoding.ids
        return ids


def _find_frame(sample: tokenizers.Encoding, *, has_segments: bool) -> Frame:
    """Reads the frame off a sample, whichever kind of post-processor made it."""
    rows = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
    pieces = []
    for (text, segment), alike in groupby(rows, key=lambda row: row[:2]):
        special = tuple(token for *_, token in alike) if text is None else ()
        pieces.append(_Piece(text, special, min(segment, 1) if has_segments else 0))
    return Frame(tuple(pieces))
