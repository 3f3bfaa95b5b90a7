"""An embedder whose transformer is a language model without its head, as Qwen3-Embedding's is."""

from dataclasses import dataclass
from typing import Any

from headway.checkpoints.architecture import ModelConfig, Weights
from headway.checkpoints.documents import read_object, refuse_options, unsupported
from headway.checkpoints.encoder.tokenizer import SequenceTemplate
from headway.checkpoints.source import Source
from headway.checkpoints.spec import HFConfig, parse_spec
from headway.exceptions import CheckpointError


@dataclass(frozen=True)
class Causal:
    config: ModelConfig
    weights: Weights


def parse_causal_spec(fields: dict[str, Any]) -> HFConfig:
    # Such embedders' own code often lifts the causal mask, under the family's name.
    refuse_options(fields, {"auto_map": {}})
    names = fields.get("architectures")
    if names and isinstance(names, list) and not str(names[0]).endswith(("Model", "ForCausalLM")):
        raise unsupported(
            f"the architecture {names[0]!r:.60}", "choose an embedder (...Model or ...ForCausalLM)"
        )
    return parse_spec(fields | {"architectures": None})


def check_end_token(source: Source, template: SequenceTemplate) -> None:
    """Releases of transformers differ on which file wins, and a vector is often that token's."""
    promised = read_object(source.find("tokenizer_config.json")).get("add_eos_token")
    if promised and not template.pieces[-1].special_tokens:
        raise CheckpointError(
            "tokenizer_config.json has add_eos_token, but tokenizer.json puts no token after a "
            "text; add it to the post_processor there, or remove add_eos_token"
        )
