"""Text to token ids, and the special tokens that go around one text or a pair."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import tokenizers
from tokenizers import normalizers

from headway.checkpoints.control import is_markup
from headway.checkpoints.documents import refuse_options
from headway.checkpoints.encoder.text import TextSettings
from headway.checkpoints.source import Source, damaged
from headway.checkpoints.tokenizer import TextEncoder
from headway.checkpoints.tokenizer_config import read_tokenizer_config
from headway.checkpoints.tokenizer_loading import configured, read_tokenizer_file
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
        source: Source,
        vocab_size: int,
        settings: TextSettings,
        *,
        is_pair: bool = False,
        num_segments: int = 1,
    ) -> None:
        file = read_tokenizer_file(path := source.require("tokenizer.json"), vocab_size)
        if max(file.get_added_tokens_decoder(), default=0) >= vocab_size:
            raise CheckpointError(
                "tokenizer.json has added tokens that the model lacks; check that they belong "
                "together"
            )
        if file.truncation:
            refuse_options({"truncation": file.truncation["direction"]}, {"truncation": "right"})
        config = read_tokenizer_config(source)
        inner = configured(file, config, vocab_size)
        if settings.lowercase:
            own = [inner.normalizer] if inner.normalizer else []
            inner.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        self._encoder = TextEncoder(inner)
        prompts = "".join(settings.prompts.values())
        self._control = self._encoder.control_tokens(lambda _, text: is_markup(text, prompts))

        sample = inner.encode("a", "a" if is_pair else None)
        self.frame = _find_frame(sample, has_segments=config.has_segments and num_segments > 1)
        """For one text in an embedder, and for a query and a document in a reranker."""
        slots = sum(piece.text is not None for piece in self.frame.pieces)
        if slots != 1 + is_pair:
            raise damaged(path, "it does not give each text one place in a sequence")

    def encode(self, text: str) -> list[int]:
        """With no special tokens around it. Those in it are read: some models want a [SEP]."""
        return self._encoder.encode(text, add_special_tokens=False)

    def encode_prompted(self, text: str, prompt: str) -> list[int]:
        """For a text that begins with `prompt`.

        A prompt that has control tokens is a template, as a chat's is, and the rest can add none.
        """
        ids = self.encode(text)
        if prompt and 0 < self._control.count_in_text(prompt) < self._control.count_in_ids(ids):
            return self._control.encode(text, trusted=prompt[: len(text)])
        return ids


def _find_frame(sample: tokenizers.Encoding, *, has_segments: bool) -> Frame:
    """Reads the frame off a sample, whichever kind of post-processor made it."""
    rows = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
    pieces = []
    for (text, segment), alike in groupby(rows, key=lambda row: row[:2]):
        special = tuple(token for *_, token in alike) if text is None else ()
        pieces.append(_Piece(text, special, min(segment, 1) if has_segments else 0))
    return Frame(tuple(pieces))
