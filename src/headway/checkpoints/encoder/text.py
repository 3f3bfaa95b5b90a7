"""How a checkpoint wants its texts prepared: prompts, case and length."""

from dataclasses import dataclass

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from headway.checkpoints.documents import (
    Document,
    DocumentT,
    parse,
    read_object,
    refuse_options,
    unsupported,
)
from headway.checkpoints.source import Source
from headway.exceptions import CheckpointError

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
class TextSettings:
    max_len: int
    """In tokens, special ones included. Often less than the model has positions for."""
    lowercase: bool
    prompts: dict[str, str]
    """Texts to put before an input, by name."""
    default_prompt: str

    @property
    def has_prompts(self) -> bool:
        return any(self.prompts.values())


class _Transformer(Document):
    transformer_task: str = _TASKS[0]
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    modality_config: dict[str, object] | None = None


class _Tokenizer(Document):
    model_max_length: PositiveFloat | None = Field(  # 1e30 stands for no limit
        None, validation_alias=AliasChoices("model_max_length", "max_len")
    )


class _Model(Document):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None


def read_text_settings(source: Source, longest: int) -> TextSettings:
    """`longest` is the most tokens that the model has positions for."""
    # Only a model with modules has settings of sentence-transformers' to miss.
    find = source.find if source.find("modules.json") else source.find_if_known

    def read(kind: type[DocumentT], name: str, neutral_values: dict[str, object]) -> DocumentT:
        fields = read_object(find(name))
        refuse_options(fields, neutral_values)
        return parse(kind, fields, name)

    transformer = read(_Transformer, "sentence_bert_config.json", _NEUTRAL_IN_TRANSFORMER)
    tokenizer = read(_Tokenizer, "tokenizer_config.json", {"truncation_side": "right"})
    model = read(_Model, "config_sentence_transformers.json", {"truncate_dim": None})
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
    return TextSettings(
        max_len=int(min(max_len, longest)),
        lowercase=transformer.do_lower_case,
        prompts=prompts,
        default_prompt="" if default is None else prompts[default],
    )
