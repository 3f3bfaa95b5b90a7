"""Translates a GGUF file's metadata into the config.json that would say the same."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

from pydantic import Field, PositiveFloat

from headway.exceptions import CheckpointError
from headway.models.parsing import ConfigModel, Count, LayerCount, Size, parse, unsupported

T = TypeVar("T")

METADATA = "the file's metadata"

SIGMOID_GATING = 2
"""As a value of the key `expert_gating_func`."""

_NEUTRAL_VALUES: dict[str, object] = {
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
"""The values at which unimplemented keys change nothing. Any other unknown key must be zero."""


def section(metadata: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}


def inconsistent(cause: str) -> CheckpointError:
    return CheckpointError(f"{cause}; the file is inconsistent, so download or convert it again")


class GgufConfig(ConfigModel):
    """The keys that start with an architecture's name. A family's subclass adds its own keys, and
    what llama.cpp assumes for that architecture."""

    architecture: ClassVar[str]
    """The value of `general.architecture`."""
    interleaves_rope: ClassVar[bool] = False
    """Whether each query and key head's rows are stored as 0, n/2, 1, n/2 + 1 and so on."""
    default_window_pattern: ClassVar[int | None] = None
    """For a file that has a window but no `window_pattern`. With None, that file is refused."""
    default_rope_pattern: ClassVar[int] = 0
    refused_keys: ClassVar[tuple[str, ...]] = ()
    """Those of the keys below that the family does not run. They count as unknown."""
    has_partial_rope: ClassVar[bool] = False
    """Whether `rope.dimension_count` may be less than a head's size."""
    sizes_vary_by_layer: ClassVar[bool] = False
    """Whether the layers may differ in `kv_heads` and in `feed_forward_length`."""
    scales_sliding_rope: ClassVar[bool] = True
    """Whether the tensor rope_freqs applies to the layers with a window too."""
    fusions: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "attn_qkv": ("attn_q", "attn_k", "attn_v"),
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    }
    """Modules that a layer may have in place of several others, with the rows of those in order."""

    tensor_names: frozenset[str] = frozenset()
    """Not a key, but the names of the file's tensors. Some options show only in them."""

    vocab_size: Size | None = None
    context_length: Size
    embedding_length: Size
    feed_forward_length: Count | list[Count] = 0
    block_count: LayerCount
    nextn_predict_layers: Count = 0
    """How many of the blocks, at the end, are a draft head and not the model's layers."""

    heads: Size = Field(alias="attention.head_count")
    kv_heads: Count | list[Count] | None = Field(None, alias="attention.head_count_kv")
    key_length: Size | None = Field(None, alias="attention.key_length")
    value_length: Size | None = Field(None, alias="attention.value_length")
    norm_eps: PositiveFloat = Field(alias="attention.layer_norm_rms_epsilon")
    scale: float = Field(0, ge=0, le=1e6, alias="attention.scale")
    window: Count = Field(0, alias="attention.sliding_window")
    window_pattern: list[bool] | int | None = Field(None, alias="attention.sliding_window_pattern")
    """Which layers have the window."""
    rope_pattern: list[bool] | None = Field(None, alias="attention.rope_pattern")

    rope_length: Size | None = Field(None, alias="rope.dimension_count")
    theta: float = Field(10_000, gt=1, lt=1e30, alias="rope.freq_base")
    sliding_theta: float | None = Field(None, gt=1, lt=1e30, alias="rope.freq_base_swa")
    scaling: str = Field("linear", alias="rope.scaling.type")
    factor: float = Field(0, alias="rope.scaling.factor")
    old_factor: float = Field(0, alias="rope.scale_linear")
    original_length: Size | None = Field(None, alias="rope.scaling.original_context_length")
    finetuned: bool = Field(False, alias="rope.scaling.finetuned")
    """Changes nothing in most architectures."""
    beta_fast: PositiveFloat | None = Field(None, alias="rope.scaling.yarn_beta_fast")
    beta_slow: PositiveFloat | None = Field(None, alias="rope.scaling.yarn_beta_slow")
    truncate: bool = Field(True, alias="rope.scaling.yarn_truncate")

    @classmethod
    def read(cls, metadata: Mapping[str, Any]) -> Self:
        """Refuses unknown keys, because each of an architecture's keys changes its maths."""
        fields = section(metadata, f"{cls.architecture}.")
        declared = {field.alias or key for key, field in cls.model_fields.items()}
        known = declared - set(cls.refused_keys)
        for key, value in fields.items():
            if key not in known and value != _NEUTRAL_VALUES.get(key, 0):
                raise unsupported(f"{cls.architecture}.{key:.60}={value!r:.60}")
        return parse(cls, fields, METADATA)

    @property
    def layer_count(self) -> int:
        if self.nextn_predict_layers >= self.block_count:
            raise unsupported("a file with only a draft head", "choose the whole model's file")
        return self.block_count - self.nextn_predict_layers

    def per_layer(self, stated: T | list[T]) -> list[T]:
        """A value for each layer, from a key that holds one for all, or one for each block."""
        if not isinstance(stated, list):
            return [stated] * self.layer_count
        if len(stated) not in (self.layer_count, self.block_count):
            raise inconsistent(f"an array has {len(stated)} entries for {self.layer_count} layers")
        return stated[: self.layer_count]

    def expand_pattern(self, pattern: list[bool] | int) -> list[bool]:
        """A flag for each layer. A number n sets all but every nth, and 0 sets all."""
        if isinstance(pattern, int):
            return [not pattern or (i + 1) % pattern != 0 for i in range(self.layer_count)]
        return self.per_layer(pattern)

    @property
    def head_dim(self) -> int:
        if not (size := self.key_length or self.embedding_length // self.heads):
            raise unsupported("head_dim=0", "it must be a multiple of 16, up to 512")
        return size

    def config_fields(self, vocab_size: int) -> dict[str, Any]:
        """The fields of the family's config. `vocab_size` is that of the file's tokenizer.

        Of sizes that differ by layer, it has the largest.
        """
        self.check_head_sizes()
        kv_heads = self._largest("attention.head_count_kv", self.kv_heads or 0) or self.heads
        if self.heads % kv_heads:
            raise inconsistent(f"{self.heads} heads cannot share {kv_heads} KV heads")
        if self.vocab_size not in (None, vocab_size):
            raise inconsistent(f"vocab_size is {self.vocab_size}, with {vocab_size} tokens")
        width = self._largest("feed_forward_length", self.feed_forward_length)
        sliding = self._sliding_layers()
        rotary = self.expand_pattern(self.rope_pattern or self.default_rope_pattern)
        rope, sliding_rope = self.rope(), self.sliding_rope()
        has_unscaled_window = any(sliding) and rope.get("factor") != sliding_rope.get("factor")
        if self.scaling == "yarn" and (has_unscaled_window or not all(rotary)):
            raise unsupported(
                "yarn RoPE scaling on only some of the layers", "choose a file without it"
            )
        return {
            "vocab_size": vocab_size,
            "hidden_size": self.embedding_length,
            **({"intermediate_size": width} if width else {}),
            "num_hidden_layers": self.layer_count,
            "num_attention_heads": self.heads,
            "num_key_value_heads": kv_heads,
            "head_dim": self.head_dim,
            "max_position_embeddings": self.context_length,
            "rms_norm_eps": self.norm_eps,
            "rope_parameters": {"full_attention": rope, "sliding_attention": sliding_rope},
            "layer_types": ["sliding_attention" if s else "full_attention" for s in sliding],
            "use_sliding_window": True,
            "sliding_window": self.window,
            "attention.scale": self.scale,
            "attention.rope_pattern": rotary,
        }

    def rope(self) -> dict[str, Any]:
        if self.scaling not in ("none", "linear", "yarn"):
            raise unsupported(
                f"rope.scaling.type={self.scaling!r:.60}", "choose a model with linear or yarn"
            )
        plain = {"rope_theta": self.theta}
        if self.rope_length and self._is_rope_partial:
            # A little more, because the product with the head's size is rounded down.
            plain["partial_rotary_factor"] = (self.rope_length + 0.5) / self.head_dim
        factor = self.factor or self.old_factor
        if self.scaling == "none" or not factor:
            return plain
        if not 1 <= factor <= 1e6:
            raise inconsistent(f"rope.scaling.factor is {factor}")
        return {
            **plain,
            "rope_type": self.scaling,
            "factor": factor,
            "original_max_position_embeddings": self.original_length,
            **self.model_dump(include={"beta_fast", "beta_slow", "truncate"}),
        }

    def sliding_rope(self) -> dict[str, Any]:
        return self.rope() | {"rope_theta": self.sliding_theta or self.theta}

    def check_head_sizes(self) -> None:
        for key, size in [
            ("attention.value_length", self.value_length),
            ("rope.dimension_count", None if self._is_rope_partial else self.rope_length),
        ]:
            if size not in (None, self.head_dim):
                raise unsupported(f"{key}={size} with keys of {self.head_dim}")

    @property
    def _is_rope_partial(self) -> bool:
        return self.has_partial_rope and (self.rope_length or self.head_dim) < self.head_dim

    def _largest(self, key: str, stated: int | list[int]) -> int:
        sizes = set(self.per_layer(stated))
        if len(sizes) > 1 and not self.sizes_vary_by_layer:
            raise unsupported(f"a {self.architecture} file whose {key} differs by layer")
        return max(sizes)

    def _sliding_layers(self) -> list[bool]:
        if not self.window:
            return [False] * self.layer_count
        stated = self.window_pattern
        if (pattern := self.default_window_pattern if stated is None else stated) is None:
            raise unsupported(
                "attention.sliding_window without attention.sliding_window_pattern",
                "choose the model's safetensors checkpoint",
            )
        return self.expand_pattern(pattern)
