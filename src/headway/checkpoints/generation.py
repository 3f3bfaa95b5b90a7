"""How a checkpoint's authors meant it to be sampled, and which tokens end its turn."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pydantic import Field, NonNegativeInt

from headway.checkpoints.source import Source, read_object
from headway.checkpoints.tokenizer import Tokenizer
from headway.checkpoints.tokenizer_config import TokenizerConfig
from headway.models.parsing import ConfigModel, parse

MAX_TEMPERATURE = 100
REPETITION_PENALTY_RANGE = (0.01, 100)
"""The penalty multiplies or divides a logit, which must stay finite at any temperature."""


@dataclass(frozen=True)
class GenerationDefaults:
    """Where the checkpoint is silent, a setting has the value that changes nothing."""

    eos_token_ids: frozenset[int] = frozenset()
    suppress_tokens: tuple[int, ...] = ()
    """These are never sampled. Gemma 4 lists the tokens that end a picture or a sound."""
    fim_token_ids: Mapping[str, int] = field(default_factory=dict)
    """The tokens for filling in the middle that the checkpoint names, by role."""
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


class _GenerationConfig(ConfigModel):
    eos_token_id: list[int] | int | None = None
    suppress_tokens: tuple[NonNegativeInt, ...] | None = Field(None, strict=False)
    temperature: float | None = Field(None, ge=0, le=MAX_TEMPERATURE)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(
        None, ge=REPETITION_PENALTY_RANGE[0], le=REPETITION_PENALTY_RANGE[1]
    )


def parse_generation_defaults(fields: Mapping[str, object], where: str) -> GenerationDefaults:
    stated = parse(_GenerationConfig, fields, where)
    return GenerationDefaults(
        _ids(stated.eos_token_id), **stated.model_dump(exclude={"eos_token_id"}, exclude_none=True)
    )


def read_generation_defaults(
    source: Source,
    eos_in_config: list[int] | int | None,
    tokenizer: Tokenizer,
    tokenizer_config: TokenizerConfig,
) -> GenerationDefaults:
    filename = "generation_config.json"
    stated = parse_generation_defaults(read_object(source.find(filename)), filename)

    # The files often disagree, and a model may end its turn with a token from any of them.
    named = {i for i in map(tokenizer.token_id, tokenizer_config.end_tokens) if i is not None}
    return replace(stated, eos_token_ids=stated.eos_token_ids | _ids(eos_in_config) | named)


def _ids(ids: list[int] | int | None) -> frozenset[int]:
    return frozenset([ids] if isinstance(ids, int) else ids or ())
