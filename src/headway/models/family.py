"""What a model family tells the loader: how to read its config, and what its tensors are called."""

import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from headway.exceptions import CheckpointError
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

Floats = NDArray[np.float32]

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_OUTER_FIELDS = (
    "model_type",
    "architectures",
    "eos_token_id",
    "tie_word_embeddings",
    "transformers_weights",
)


def read_activation(name: str, *, gated: bool) -> Activation:
    """From its name in config.json. The kernels have the exact GELU only without a gate."""
    known = [each for each in _ACTIVATIONS if not (gated and each == "gelu")]
    if name not in known:
        advice = f"choose a model with one of {', '.join(known)}"
        raise NotBuiltIn(f"the activation {name!r:.60}", advice)
    return _ACTIVATIONS[name]


class HFConfig(ConfigModel):
    """config.json. A family's subclass declares the fields that transformers reads for that family,
    with transformers' defaults.

    A field whose alias has a dot, as GGUF's keys do, is for what only a GGUF file can state.
    """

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
        aliases = (field.alias or "" for field in cls.model_fields.values())
        refuse_options(fields, lacking | {alias: None for alias in aliases if "." in alias})
        return parse(cls, fields, "config.json")

    @abstractmethod
    def describe(self) -> ModelSpec:
        """Raises `NotBuiltIn` for a model that only transformers can run."""

    def constants(self) -> Mapping[str, Sequence[int]]:
        """Vectors of int64 that follow from the config, by their names in safetensors. transformers
        prefers stored ones, so a checkpoint that stores other values is refused."""
        return {}


@dataclass(frozen=True)
class Place:
    """How a file stores one of a block's tensors, where its name does not say it all.

    Tensors that have the same name are stored as one, with their rows joined in the block's order.
    In a stack of matrices or of biases, the rows are joined within each item of the stack.
    """

    name: str
    """A {} stands for the index of a matrix in a stack, or of a piece of a table."""
    _: KW_ONLY
    interleave: int | Callable[[Any], int] = 0
    """If not 0, the tensors of this name take turns, this many rows at a time. A function is given
    the block."""
    order: Callable[[Any], Sequence[int]] | None = None
    """Given the block, says which stored row each row is. The pattern repeats, head by head."""
    transposed: bool = False
    """Whether the matrix is stored as (inputs, outputs). If all the matrices of a name are, they
    were joined before they were transposed."""
    convert: Callable[[Floats], Floats] | None = None
    """Turns the stored values into the block's. Not for matrices."""
    has_norm_offset: bool = True
    """False for a norm to which the family's `safetensors_norm_offset` does not apply."""
    in_layer: bool = True
    """False for a layer's tensor whose name does not start with the layer's prefix."""


Places = str | Place | tuple[str | Place, ...]
"""A tuple lists alternatives, and the first that the files hold is taken."""


class Names(NamedTuple):
    """Where each file format stores a module or a tensor."""

    safetensors: Places
    gguf: Places = ""


def rope_order(plain: int, turned: int) -> list[int]:
    """The `Place.order` of a head whose last `turned` rows are stored pair by pair."""
    end = plain + turned
    return [*range(plain), *range(plain, end, 2), *range(plain + 1, end, 2)]


def _as_language_model(name: str) -> str:
    """A multimodal checkpoint nests its language model, before or after "model.". Some releases of
    transformers nest it again when they save a fine-tune. A model that was saved without its head,
    as embedders are, lacks the prefix. A draft head may have it or not."""
    name = re.sub(r"^(model\.)?(language_model\.)+", r"\1", name)
    name = re.sub(r"^model\.mtp\.", "mtp.", name)
    return "model." * name.startswith(("embed_tokens.", "layers.", "norm.")) + name


@dataclass(frozen=True)
class Family:
    """Everything that Headway knows about one `model_type`."""

    model_type: str
    config: type[HFConfig]
    tensors: Mapping[str, Names]
    """By the names that the blocks give them. A key is one tensor, such as "mixer.sinks", or a
    module, such as "mixer.q", whose names then lack ".weight" and ".bias". A key that starts with a
    block's class, such as "DeltaRule.o", is for only those blocks. "layer" is the prefix of a
    layer's names, with {} for its index. "draft_head.layer" is that of a draft head's layer, and in
    all of a draft head's names {} stands for the number of the model's layers."""
    gguf: type[GgufConfig] | None = None
    is_encoder: bool = False
    """Whether it only embeds or scores texts. Such checkpoints often carry heads for other tasks,
    which the loader ignores."""

    is_multimodal: bool = False
    """Whether config.json nests the language model's fields in `text_config`."""
    quant_method: Literal["mxfp4"] | None = None
    """Of the one kind of `quantization_config` that the family's checkpoints may have."""

    canonical_name: Callable[[str], str] = _as_language_model
    """Maps a name in a safetensors file to the spelling in `tensors`, where checkpoints differ."""
    unused_tensors: tuple[str, ...] = ("*rotary_emb.inv_freq",)
    """Glob patterns for the tensors that a language model's files may hold beside those of its
    spec, such as a vision tower's. {layers} stands for the number of layers. Any other tensor stops
    the load."""
    safetensors_norm_offset: float = 0.0
    """What the loader adds to a norm's weights. GGUF files store the sum."""

    tokenizer_class: str = ""
    """The class that `AutoTokenizer` takes if no file names one."""
    ignores_stated_tokenizer: bool = False
    """Whether `AutoTokenizer` takes `tokenizer_class` even if a file names another."""
    may_fix_tokenizer_regex: bool = False
    """Whether `fix_mistral_regex` in tokenizer_config.json applies."""

    def read_config(self, fields: Mapping[str, Any]) -> HFConfig:
        return self.config.read(_text_fields(fields) if self.is_multimodal else fields)

    def is_unused(self, tensor: str, layers: int) -> bool:
        return any(fnmatchcase(tensor, each.format(layers=layers)) for each in self.unused_tensors)


def _text_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `text_config`, except where transformers prefers the outer config's. The
    result still holds `text_config`, for a family that needs one of the inner values."""
    if not isinstance(text := fields.get("text_config"), dict):
        raise CheckpointError("config.json lacks text_config; add it")
    stated = {name: fields[name] for name in _OUTER_FIELDS if fields.get(name) is not None}
    return text | stated | {"text_config": text}
