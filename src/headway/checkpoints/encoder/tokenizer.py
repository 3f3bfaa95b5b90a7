"""An encoder's text settings, its tokenizer, and the special tokens around a text or a pair."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import tokenizers
from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt
from tokenizers import normalizers

from headway.checkpoints.control_tokens import is_markup
from headway.checkpoints.source import Source, damaged, read_object
from headway.checkpoints.tokenizer import TextEncoder
from headway.checkpoints.tokenizer_config import (
    apply_config,
    read_tokenizer_config,
    read_tokenizer_file,
)
from headway.exceptions import CheckpointError
from headway.models.parsing import ConfigModel, ConfigT, parse, refuse_options, unsupported

_NEUTRAL_IN_TRANSFORMER: dict[str, object] = {
    "processing_kwargs": {},
    "tokenizer_args": {},
    "processor_kwargs": {},
    "config_args": {},
    "config_kwargs": {},
    "tokenizer_name_or_path": None,
    "query_length": None,
    "document_length": None,
    "query_expansion": None,
}
_TASKS = ("feature-extraction", "sequence-classification")


@dataclass(frozen=True)
class InputSettings:
    """How a checkpoint wants its texts prepared: length, case and prompts."""

    max_len: int
    """In tokens, special ones included. Often less than the model has positions for."""
    lowercase: bool
    prompts: dict[str, str]
    """Texts to put before an input, by name."""
    default_prompt: str

    @property
    def has_prompts(self) -> bool:
        return any(self.prompts.values())


class _TransformerFile(ConfigModel):
    transformer_task: str = _TASKS[0]
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    modality_config: dict[str, object] | None = None


class _TokenizerFile(ConfigModel):
    model_max_length: PositiveFloat | None = Field(  # 1e30 stands for no limit
        None, validation_alias=AliasChoices("model_max_length", "max_len")
    )


class _PromptsFile(ConfigModel):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None


def read_text_settings(source: Source, longest: int) -> InputSettings:
    """`longest` is the most tokens that the model has positions for."""
    # Only a model with modules.json can have sentence-transformers' settings, so only then is it
    # an error if the hub's cache cannot tell whether their files exist.
    find = source.find if source.find("modules.json") else source.find_if_known

    def read(kind: type[ConfigT], name: str, neutral_values: dict[str, object]) -> ConfigT:
        fields = read_object(find(name))
        refuse_options(fields, neutral_values)
        return parse(kind, fields, name)

    transformer = read(_TransformerFile, "sentence_bert_config.json", _NEUTRAL_IN_TRANSFORMER)
    tokenizer = read(_TokenizerFile, "tokenizer_config.json", {"truncation_side": "right"})
    model = read(_PromptsFile, "config_sentence_transformers.json", {"truncate_dim": None})
    if transformer.transformer_task not in _TASKS:
        raise unsupported(
            f"transformer_task={transformer.transformer_task!r:.60}",
            "choose a dense embedder or a cross-encoder",
        )
    if "message" in (transformer.modality_config or {}):
        raise unsupported(
            "putting texts through a chat template (message, in modality_config)",
            "choose a model that takes plain text",
        )

    prompts = {name: prompt or "" for name, prompt in (model.prompts or {}).items()}
    default = model.default_prompt_name
    if default is not None and default not in prompts:
        raise CheckpointError(
            f"default_prompt_name in config_sentence_transformers.json is {default!r:.60}, which "
            "is not among its prompts; correct it"
        )
    max_len = transformer.max_seq_length or tokenizer.model_max_length or longest
    return InputSettings(
        max_len=int(min(max_len, longest)),
        lowercase=transformer.do_lower_case,
        prompts=prompts,
        default_prompt="" if default is None else prompts[default],
    )


@dataclass(frozen=True)
class _TemplatePiece:
    text: int | None  # which of the texts stands here, if one does
    special_tokens: tuple[int, ...]
    segment: int


@dataclass(frozen=True)
class SequenceTemplate:
    """Where a tokenizer puts its special tokens, and which segment each part is in."""

    pieces: tuple[_TemplatePiece, ...]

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
    """Tokenises an embedder's or a reranker's inputs. Thread-safe and picklable."""

    def __init__(
        self,
        source: Source,
        vocab_size: int,
        settings: InputSettings,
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
        inner = apply_config(file, config, vocab_size)
        if settings.lowercase:
            own = [inner.normalizer] if inner.normalizer else []
            inner.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        self._encoder = TextEncoder(inner)
        prompts = "".join(settings.prompts.values())
        self._control = self._encoder.control_tokens(lambda _, text: is_markup(text, prompts))

        sample = inner.encode("a", "a" if is_pair else None)
        has_segments = config.has_segments and num_segments > 1
        self.template = _find_template(sample, has_segments=has_segments)
        """For one text in an embedder, and for a query and a document in a reranker."""
        slots = sum(piece.text is not None for piece in self.template.pieces)
        if slots != 1 + is_pair:
            raise damaged(path, "it does not give each text one place in a sequence")

    def encode(self, text: str) -> list[int]:
        """Adds no special tokens, but parses those in `text`, since some models expect a [SEP]."""
        return self._encoder.encode(text, add_special_tokens=False)

    def encode_prompted(self, text: str, prompt: str) -> list[int]:
        """Encodes a text that begins with `prompt`.

        A prompt with control tokens acts as a chat template, so the rest of the text may add none.
        """
        ids = self.encode(text)
        if prompt and 0 < self._control.count_in_text(prompt) < self._control.count_in_ids(ids):
            return self._control.encode(text, trusted=prompt[: len(text)])
        return ids


def _find_template(sample: tokenizers.Encoding, *, has_segments: bool) -> SequenceTemplate:
    """Infers the template from an encoded sample, which works for any kind of post-processor."""
    rows = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
    pieces = []
    for (text, segment), alike in groupby(rows, key=lambda row: row[:2]):
        special = tuple(token for *_, token in alike) if text is None else ()
        pieces.append(_TemplatePiece(text, special, min(segment, 1) if has_segments else 0))
    return SequenceTemplate(tuple(pieces))
