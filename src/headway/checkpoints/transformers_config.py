"""What Headway reads from the config of a model that transformers runs, and what it refuses."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import transformers
from pydantic import AliasChoices, Field

from headway.checkpoints.source import Source, read_object
from headway.exceptions import CheckpointError
from headway.models.parsing import Document, parse, refuse_options, unsupported

DEFAULT_MAX_LEN = 8192
"""For a model that states no limit, as recurrent ones do."""

_LENGTHS = ("max_position_embeddings", "max_seq_len")
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_NEUTRAL_VALUES: dict[str, object] = {
    "transformers_weights": None,  # names a file to load, which may be pickled
    "experts_implementation": None,  # these may name kernels on the hub
    "_experts_implementation": None,
}


@dataclass(frozen=True)
class Extent:
    vocab_size: int
    max_len: int
    is_shortened: bool
    """Whether the model could go on past `max_len`, by changing its RoPE frequencies."""
    eos_token_id: list[int] | int | None


class _Fields(Document):
    model_type: str
    architectures: list[str] | None = None
    auto_map: dict[str, Any] | None = None
    layers: int = Field(1, le=1024, validation_alias=AliasChoices("num_hidden_layers", "n_layer"))


class _Sizes(Document):
    vocab_size: int = Field(gt=0, le=2**22)
    eos_token_id: list[int] | int | None = None


def check_fields(source: Source, trust_remote_code: bool) -> None:
    """Before transformers sees them."""
    stated = read_object(source.require("config.json"))
    fields = parse(_Fields, stated, "config.json")
    refuse_options(stated, _NEUTRAL_VALUES)

    if "AutoModelForCausalLM" in (fields.auto_map or {}):
        if trust_remote_code:
            return
        if fields.model_type not in transformers.CONFIG_MAPPING:
            raise CheckpointError(
                f"the architecture {fields.model_type!r:.60} needs the Python code that comes with "
                "the model; read that code, then pass --trust-remote-code (trust_remote_code=True)"
            )
    if fields.model_type not in transformers.CONFIG_MAPPING:
        raise unsupported(
            f"the architecture {fields.model_type!r:.60}",
            f"transformers {transformers.__version__} lacks it too, so try a newer one",
        )
    if fields.architectures and not any(x.endswith(_GENERATORS) for x in fields.architectures):
        raise _not_causal(fields.architectures[0])


def check_config(config: Any, trust_remote_code: bool) -> None:
    has_code = trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config.is_encoder_decoder or not (has_code or is_known):
        raise _not_causal(config.model_type)


def read_extent(config: Any) -> Extent:
    text = config.get_text_config(decoder=True)
    stated = {name: getattr(text, name, None) for name in _Sizes.model_fields}
    sizes = parse(_Sizes, stated, "config.json")
    lengths = (getattr(text, name, None) for name in _LENGTHS)
    longest = next((n for n in lengths if isinstance(n, int) and n > 1), DEFAULT_MAX_LEN)
    steady = min(_steady_lengths(text, longest), default=None)
    return Extent(sizes.vocab_size, steady or longest, steady is not None, sizes.eos_token_id)


def _steady_lengths(text: Any, longest: int) -> Iterator[int]:
    """Past these, the frequencies follow the longest sequence in a pass. A reply would then depend
    on its neighbours, and on where its prompt was cut into chunks."""
    stated = getattr(text, "rope_parameters", None) or {}
    for rope in (stated, *(each for each in stated.values() if isinstance(each, dict))):
        if rope.get("rope_type") == "dynamic":
            yield longest
        elif rope.get("rope_type") == "longrope":
            yield min(longest, rope.get("original_max_position_embeddings", longest))


def _not_causal(architecture: str) -> CheckpointError:
    return unsupported(
        f"the architecture {architecture!r:.60}", "choose a causal language model (...ForCausalLM)"
    )
