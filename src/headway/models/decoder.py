"""What the families of language models share: Llama's config fields, layer and tensor names."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

from pydantic import Field, PositiveFloat, field_validator

from headway.exceptions import CheckpointError
from headway.models.blocks.attention import Attention, LatentAttention, SlidingAttention
from headway.models.blocks.basic import RMSNorm
from headway.models.blocks.feed_forward import Dense, Experts
from headway.models.family import HFConfig, Names, read_activation
from headway.models.parsing import Count, NotBuiltIn, Size, require_multiple, unsupported
from headway.models.rope import read_rope
from headway.models.spec import Embedding, LayerSpec, LMHead, ModelSpec

T = TypeVar("T")

DECODER_TENSORS = {
    "embedding.tokens": Names("model.embed_tokens", "token_embd"),
    "layer": Names("model.layers.{}", "blk.{}"),
    "mixer.before": Names("input_layernorm", "attn_norm"),
    "mixer.q": Names("self_attn.q_proj", "attn_q"),
    "mixer.k": Names("self_attn.k_proj", "attn_k"),
    "mixer.v": Names("self_attn.v_proj", "attn_v"),
    "mixer.q_norm": Names("self_attn.q_norm", "attn_q_norm"),
    "mixer.k_norm": Names("self_attn.k_norm", "attn_k_norm"),
    "mixer.o": Names("self_attn.o_proj", "attn_output"),
    "ffn.before": Names("post_attention_layernorm", "ffn_norm"),
    "ffn.gate": Names("mlp.gate_proj", "ffn_gate"),
    "ffn.up": Names("mlp.up_proj", "ffn_up"),
    "ffn.down": Names("mlp.down_proj", "ffn_down"),
    "final_norm": Names("model.norm", "output_norm"),
    "head": Names("lm_head", "output"),
}


def expert_tensors(
    module: str, singly: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
) -> dict[str, Names]:
    """The experts' matrices, which safetensors hold in stacks, or `singly` under these names."""
    parts = zip(("gate", "up", "down"), ("gate_up", "gate_up", "down"), singly, strict=True)
    return {
        f"ffn.experts.{part}.weight": Names(
            (f"{module}.{stack}_proj", f"{module}.{{}}.{one}.weight"), f"ffn_{part}_exps.weight"
        )
        for part, stack, one in parts
    }


_GENERATES = ("ForCausalLM", "ForConditionalGeneration")
_NEUTRAL_VALUES: dict[str, object] = {
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": False,
    "is_causal": True,
    "per_layer_config": {},
    "transformers_weights": None,  # names other weights than the usual files
}


class DecoderConfig(HFConfig):
    """The fields that Llama and its descendants share, and methods that make blocks of them."""

    neutral_values: ClassVar[Mapping[str, object]] = _NEUTRAL_VALUES
    left_to_transformers: ClassVar[tuple[str, ...]] = ()
    """The options in `neutral_values` that transformers does implement for this family. They make
    the model fall back to transformers. The others are refused, because it would ignore them."""
    can_slide: ClassVar[bool] = False
    """Whether transformers implements sliding windows for this family."""
    has_partial_rope: ClassVar[bool] = False
    """Whether transformers implements `partial_rotary_factor` for this family."""
    layer_kinds: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    """What `layer_types` may hold."""

    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: str = "silu"

    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = 10_000.0
    original_max_position_embeddings: Size | None = None
    layer_types: list[str] | None = None
    sliding_window: Count | None = None

    # These two overrule what the family says.
    gguf_scale: float | None = Field(None, alias="attention.scale")
    gguf_rotary_layers: list[bool] | None = Field(None, alias="attention.rope_pattern")

    @field_validator("layer_types")
    @classmethod
    def _known_kinds(cls, kinds: list[str] | None) -> list[str] | None:
        for kind in kinds or ():
            if kind not in cls.layer_kinds:
                raise ValueError(f"{kind!r:.40} is not one of {', '.join(cls.layer_kinds)}")
        return kinds

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> Self:
        config = super().read({**fields, **dict.fromkeys(cls.left_to_transformers)})
        if config.architectures and not any(x.endswith(_GENERATES) for x in config.architectures):
            raise unsupported(
                f"the architecture {config.architectures[0]!r:.60}",
                "choose a model that generates text (...ForCausalLM)",
            )
        slides = config.sliding_window and "sliding_attention" in (config.layer_types or ())
        if slides and not cls.can_slide:  # transformers would slide in decode, but not in prefill
            raise unsupported(
                f"sliding_attention in the layer_types of {config.model_type}",
                "remove layer_types, or give the model_type mistral if it was trained with a "
                "window",
            )
        for option in cls.left_to_transformers:
            if fields.get(option) not in (None, cls.neutral_values[option]):
                raise NotBuiltIn(f"{option}={fields[option]!r:.60}")
        return config

    def describe(self) -> ModelSpec:
        return self.llama_model(self.attention_layers())

    @property
    def norm(self) -> RMSNorm:
        return RMSNorm(self.rms_norm_eps)

    @property
    def window(self) -> int | None:
        """Of the sliding layers. With none, they attend to every position like the others."""
        return self.sliding_window

    def is_sliding(self, layer: int) -> bool:
        """Asked only if config.json has no `layer_types`."""
        return False

    def is_rotary(self, layer: int) -> bool:
        return True

    def sliding_layers(self) -> list[bool]:
        if self.layer_types is None:
            return list(map(self.is_sliding, range(self.num_hidden_layers)))
        kinds = self.per_layer("layer_types", self.layer_types)
        return [kind == "sliding_attention" for kind in kinds]

    def attention(self, *, sliding: bool = False, rotary: bool = True, **fields: Any) -> Attention:
        """One layer's mixer. `fields` are those of `Attention`. The sizes default to the config's,
        and `scale` to 1 / sqrt(head_dim)."""
        heads = fields.pop("heads", self.num_attention_heads)
        kv_heads = fields.pop("kv_heads", self.num_key_value_heads) or heads
        head_dim = fields.pop("head_dim", self.head_dim) or self.hidden_size // heads
        _check_attention_sizes(heads, kv_heads, head_dim)
        scale = fields.pop("scale", None) or 1 / math.sqrt(head_dim)
        settings = self.rope_settings(sliding)
        rope, factor = read_rope(settings, head_dim, may_be_partial=self.has_partial_rope)
        mixer = Attention(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            # The factor lengthens both the query and the key.
            scale=(factor**2 if rotary else 1) * (self.gguf_scale or scale),
            rope=rope if rotary else None,
            **fields,
        )
        window = self.window if sliding else None
        return SlidingAttention(**vars(mixer), window=window) if window else mixer

    def attention_layers(self, **fields: Any) -> list[Attention]:
        """Each layer's mixer, in a model whose layers all have `attention` with these `fields`."""
        rotary = self.gguf_rotary_layers or map(self.is_rotary, range(self.num_hidden_layers))
        mixers = [
            self.attention(sliding=is_sliding, rotary=is_rotary, **fields)
            for is_sliding, is_rotary in zip(self.sliding_layers(), rotary, strict=True)
        ]
        if len({mixer.scale for mixer in mixers}) > 1:
            raise NotBuiltIn(
                "yarn RoPE scaling on only some of the layers", "remove it from config.json"
            )
        return mixers

    def dense(self, activation: str | None = None, size: int | None = None) -> Dense:
        """A gated feed-forward, by default with `hidden_act` and `intermediate_size`."""
        size = _require_even("intermediate_size", size or self.intermediate_size)
        return Dense(size, read_activation(activation or self.hidden_act, gated=True))

    def experts(self, count: int, top_k: int, size: int, **fields: Any) -> Experts:
        """`size` is that of one expert, and `fields` are those of `Experts`."""
        if not 0 < top_k <= count:
            raise CheckpointError(
                f"each token is to run {top_k} experts, but the model has {count}; correct that"
            )
        if count > 4096 or top_k > 64:
            raise NotBuiltIn(f"a choice of {top_k} in {count} experts", "the most is 64 in 4096")
        fields.setdefault("expert", self.dense(size=size))
        return Experts(count=count, top_k=top_k, **fields)

    def llama_model(self, mixers: Sequence[Attention]) -> ModelSpec:
        """A model that is Llama in all but its mixers."""
        ffn = self.dense()
        return self.model([LayerSpec(mixer, ffn, before=self.norm) for mixer in mixers])

    def model(
        self, layers: Sequence[LayerSpec], *, embedding_scale: float = 1.0, logit_scale: float = 1.0
    ) -> ModelSpec:
        """Puts `layers` between a token embedding, and a final norm and a head."""
        mixers = [x.mixer for x in layers if isinstance(x.mixer, Attention | LatentAttention)]
        extended = [mixer.rope.extended_len for mixer in mixers if mixer.rope]
        return ModelSpec(
            vocab_size=self.vocab_size,
            hidden_size=_require_even("hidden_size", self.hidden_size),
            max_len=max([self.max_position_embeddings, *extended]),
            embedding=Embedding(self.vocab_size, embedding_scale),
            layers=tuple(layers),
            final_norm=self.norm,
            head=LMHead(self.vocab_size, logit_scale),
        )

    def per_layer(self, name: str, values: Sequence[T]) -> Sequence[T]:
        """Checks that the field `name` has one value for each layer."""
        if len(values) != self.num_hidden_layers:
            raise CheckpointError(
                f"{name} in config.json has {len(values)} entries for {self.num_hidden_layers} "
                "layers; correct it"
            )
        return values

    def rope_settings(self, sliding: bool) -> dict[str, Any]:
        """For the sliding layers, or for the others.

        Merges `rope_parameters`, from transformers 5, with the older fields that it replaced.
        """
        stated = self.rope_parameters_by_type(sliding)
        if stated is None:
            stated = self.rope_parameters or {}
        if self.rope_scaling:
            has_own_theta = stated.get("rope_theta") not in (None, self.rope_theta)
            if has_own_theta and "rope_theta" not in self.rope_scaling:
                raise unsupported(
                    "rope_scaling beside rope_parameters, whose rope_theta transformers would "
                    "drop,",
                    "move the scaling into rope_parameters",
                )
            stated = self.rope_scaling
        if length := self.original_max_position_embeddings:
            stated = stated | {"original_max_position_embeddings": length}
        return self.with_rope_defaults(stated, self.rope_theta)

    def rope_parameters_by_type(self, sliding: bool) -> dict[str, Any] | None:
        """None unless `rope_parameters` has a set for each type of layer."""
        sets = self.rope_parameters or {}
        if not sets.keys() & {"sliding_attention", "full_attention"}:
            return None
        stated = sets.get("sliding_attention" if sliding else "full_attention") or {}
        if not isinstance(stated, dict):
            raise CheckpointError(
                f"rope_parameters in config.json holds {stated!r:.60}, not an object; correct it"
            )
        return stated

    def with_rope_defaults(self, stated: Mapping[str, Any], theta: float) -> dict[str, Any]:
        return {
            "rope_theta": theta,
            "original_max_position_embeddings": self.max_position_embeddings,
            **{name: value for name, value in stated.items() if value is not None},
        }


def _check_attention_sizes(heads: int, kv_heads: int, head_dim: int) -> None:
    require_multiple("head_dim", head_dim, 16, up_to=512)
    if heads % kv_heads:
        raise CheckpointError(
            f"num_attention_heads ({heads}) in config.json is not a multiple of "
            f"num_key_value_heads ({kv_heads}); correct it"
        )


def _require_even(name: str, size: int) -> int:
    if size % 2:
        raise NotBuiltIn(f"{name}={size}", "it must be even")
    return size
