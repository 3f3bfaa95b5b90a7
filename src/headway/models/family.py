"""What a model family tells the loader: how to read its config, and what its tensors are called."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from headway.models.blocks.basic import Activation
from headway.models.gguf import GgufConfig
from headway.models.parsing import (
    ConfigModel,
    LayerCount,
    NotBuiltIn,
    Size,
    VocabSize,
    parse,
    refuse_options,
)
from headway.models.spec import ModelSpec

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def read_activation(name: str, *, gated: bool) -> Activation:
    """From its name in config.json. The kernels have the exact GELU only without a gate."""
    known = [each for each in _ACTIVATIONS if not (gated and each == "gelu")]
    if name not in known:
        advice = f"choose a model with one of {', '.join(known)}"
        raise NotBuiltIn(f"the activation {name!r:.60}", advice)
    return _ACTIVATIONS[name]


class HFConfig(ConfigModel):
    """config.json. A family's subclass declares the fields that transformers reads for that family,
    with transformers' defaults."""

    neutral_values: ClassVar[Mapping[str, object]] = {}
    """Options that change the maths, each with the value at which it does not. Any other value is
    refused, unless the family implements the option and so declares it as a field."""

    model_type: str
    architectures: list[str] | None = None
    vocab_size: VocabSize
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: LayerCount
    num_attention_heads: Size
    tie_word_embeddings: bool = False
    eos_token_id: list[int] | int | None = None

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> Self:
        """Checks config.json, and refuses the options that `describe` would ignore."""
        lacking = {k: v for k, v in cls.neutral_values.items() if k not in cls.model_fields}
        refuse_options(fields, lacking)
        return parse(cls, fields, "config.json")

    @abstractmethod
    def describe(self) -> ModelSpec:
        """Raises `NotBuiltIn` for a model that only transformers can run."""


class Names(NamedTuple):
    """What a module is called in each file format, without ".weight" or ".bias"."""

    safetensors: str
    gguf: str = ""


def _with_model_prefix(name: str) -> str:
    """A language model that was saved without its head, as embedders are, lacks the prefix."""
    return "model." * name.startswith(("embed_tokens.", "layers.", "norm.")) + name


@dataclass(frozen=True)
class Family:
    """Everything that Headway knows about one `model_type`."""

    model_type: str
    config: type[HFConfig]
    tensors: Mapping[str, Names]
    """By the names that the blocks give them. "layer" is the prefix of a layer's modules, with {}
    for its index. Modules that share a name are stored as one, stacked in the block's order."""
    gguf: type[GgufConfig] | None = None
    is_encoder: bool = False
    """Whether it only embeds or scores texts. Such checkpoints often carry heads for other tasks,
    which the loader ignores."""

    canonical_name: Callable[[str], str] = _with_model_prefix
    """Maps a name in a safetensors file to the spelling in `tensors`, where checkpoints differ."""
    unused_tensors: tuple[str, ...] = ("*rotary_emb.inv_freq",)
    """Glob patterns for the canonical names that a language model's safetensors may hold beside
    those of its spec, such as a vision tower's. Any other tensor stops the load."""
    safetensors_norm_offset: float = 0.0
    """What the loader adds to a norm's weights. GGUF files store the sum."""

    tokenizer_class: str = ""
    """The class that `AutoTokenizer` takes if no file names one."""
    ignores_stated_tokenizer: bool = False
    """Whether `AutoTokenizer` takes `tokenizer_class` even if a file names another."""
    may_fix_tokenizer_regex: bool = False
    """Whether `fix_mistral_regex` in tokenizer_config.json applies."""
