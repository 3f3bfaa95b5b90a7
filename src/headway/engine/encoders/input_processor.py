"""The caller's side of an encoder: texts in, sequences that fit the model out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from headway.backends.interface import Indices
from headway.checkpoints import EncoderCheckpoint
from headway.checkpoints.encoder.checkpoint import EncoderKind
from headway.exceptions import InvalidRequest
from headway.validation.values import refusal, well_formed


@dataclass(frozen=True, slots=True, eq=False)
class EncoderInputs:
    """Whole sequences, one after another with no padding."""

    tokens: Indices  # (rows,)
    segments: Indices  # (rows,) token type ids: which text of a pair each token is from
    lengths: Indices  # (sequences,)
    truncated: tuple[int, ...] = ()
    """The sequences that were cut to fit."""


_CHARACTERS_PER_TOKEN = (8, 32, 128)
"""Ever longer starts of a text are tokenised until one gives enough tokens. The first ratio covers
ordinary text, and the last bounds the time that any text can take."""
_UNSTABLE_TOKENS = 128
"""If a text is cut inside a word, this many of its last tokens may differ from the whole text's."""


class _TokenisedText(NamedTuple):
    tokens: list[int]
    is_whole: bool


class EncoderInputProcessor:
    """Tokenises and truncates texts for one encoder. Its methods raise `InvalidRequest`.

    It is immutable, so any thread may use it, and a pickled copy works the same.
    """

    def __init__(self, checkpoint: EncoderCheckpoint, max_model_len: int | None = None) -> None:
        """`max_model_len` can lower the checkpoint's own limit, never raise it."""
        self.kind: EncoderKind = checkpoint.kind
        self.dimensions = checkpoint.head.dimensions
        self.normalizes = checkpoint.head.normalizes
        self._tokenizer = checkpoint.tokenizer
        self._settings = checkpoint.text
        longest = checkpoint.text.max_len
        self.max_model_len = longest if max_model_len is None else min(max_model_len, longest)
        special = self._tokenizer.template.num_special
        self._room = self.max_model_len - special
        if self._room < 2:
            raise refusal("max_model_len", f"be at least {special + 2}", self.max_model_len)

    def texts(self, texts: Sequence[str], *, prompt_name: str | None = None) -> EncoderInputs:
        """For an embedder. A text that is too long loses its end."""
        self._require("embedder")
        prompt = self._prompt(prompt_name)
        return self._inputs([self._tokenise(text, "input", prompt)] for text in texts)

    def pairs(self, query: str, documents: Sequence[str]) -> EncoderInputs:
        """For a reranker. A pair that is too long loses the end of its longer text first."""
        self._require("reranker")
        first = self._tokenise(query, "query", self._prompt(None))
        return self._inputs([first, self._tokenise(text, "documents")] for text in documents)

    def _require(self, kind: EncoderKind) -> None:
        if self.kind != kind:
            what = "an embedder, which cannot rerank"
            if self.kind == "reranker":
                what = "a reranker, which gives no embeddings"
            raise InvalidRequest(f"this model is {what}; choose another", "model")

    def _prompt(self, name: str | None) -> str:
        prompts = self._settings.prompts
        if name is None:
            return self._settings.default_prompt
        if name not in prompts:
            raise InvalidRequest(
                f"prompt_name must be one of this model's ({', '.join(prompts) or 'it has none'}); "
                f"got {name!r:.60}",
                "prompt_name",
            )
        return prompts[name]

    def _tokenise(self, text: str, field: str, prompt: str = "") -> _TokenisedText:
        """Tokenises no more of a text than it takes to fill the model."""
        text = prompt + text
        enough = self._room + _UNSTABLE_TOKENS
        for characters in _CHARACTERS_PER_TOKEN:
            start = text[: characters * enough]
            tokens = self._tokenizer.encode_prompted(well_formed(start), prompt)
            if len(start) == len(text) or len(tokens) >= enough:
                break
        return _TokenisedText(tokens, is_whole=len(start) == len(text))

    def _inputs(self, sequences: Iterable[list[_TokenisedText]]) -> EncoderInputs:
        tokens: list[int] = []
        segments: list[int] = []
        lengths, truncated = [], []
        for index, texts in enumerate(sequences):
            sizes = [len(text.tokens) for text in texts]
            if sum(sizes) > self._room or not all(text.is_whole for text in texts):
                truncated.append(index)
                sizes = _cut_longest_first(sizes, self._room)
            kept = (text.tokens[:size] for text, size in zip(texts, sizes, strict=True))
            own_tokens, own_segments = self._tokenizer.template.around(*kept)
            if not own_tokens:
                raise InvalidRequest(
                    f"input[{index}] has nothing that this model's tokenizer keeps", "input"
                )
            tokens += own_tokens
            segments += own_segments
            lengths.append(len(own_tokens))
        int32s = partial(np.array, dtype=np.int32)
        return EncoderInputs(int32s(tokens), int32s(segments), int32s(lengths), tuple(truncated))


def _cut_longest_first(sizes: list[int], room: int) -> list[int]:
    """How many tokens each of one or two texts may keep, by transformers' `longest_first`."""
    if len(sizes) == 1:
        return [room]
    shorter = min(*sizes, room // 2)
    return [room - shorter, shorter] if sizes[0] > sizes[1] else [shorter, room - shorter]
