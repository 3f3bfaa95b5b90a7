"""Qwen4: Qwen3.5's experts, with four residual streams, sparse attention and n-gram embeddings."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, count, islice
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, AliasPath, Field

from headway.exceptions import CheckpointError
from headway.models.blocks.attention import Attention, Indexer
from headway.models.blocks.basic import TableShape
from headway.models.blocks.recurrent import DeltaRule
from headway.models.blocks.streams import HyperConnection, NgramHash, NgramInput, StreamMix
from headway.models.families import qwen3_5
from headway.models.family import Family, Names, Place
from headway.models.gguf import inconsistent
from headway.models.parsing import (
    Count,
    NotBuiltIn,
    Size,
    require_multiple,
    require_range,
    unsupported,
)
from headway.models.spec import LayerSpec, ModelSpec

Token = Annotated[int, Field(ge=0, le=2**22)]

_NGRAMS = "ple.ple_embedding"


class Qwen4Config(qwen3_5.Qwen35MoeConfig):
    # Releases of transformers have given the layers with attention three names.
    layer_kinds = (
        "linear_attention",
        "full_attention",
        "qwen_sparse_attention",
        "indexed_attention",
    )

    partial_rotary_factor: float | None = None
    num_experts: Size = 512
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True
    output_gate_type: Literal["silu", "sigmoid"] | None = None

    # "hc" stands for hyper-connections, and "ple" for the per-layer embeddings of n-grams.
    hc_count: Size = 4
    hc_lowrank: Size = 320

    indexer_n_heads: Size
    indexer_kv_heads: Literal[1]
    indexer_head_dim: Size
    indexer_budget: Size
    indexer_compress_ratio: Size

    ple_layer_ids: list[Size] | None = None
    """Counted from 1."""
    ple_embed_dim: Size | None = None
    ple_conv_kernel_size: Size = 4
    ngram_size: int = Field(3, ge=2)
    heads_per_ngram: Size = 8
    ngram_vocab_size_base: Size = 20_000_000
    seed: int = 1234
    end_tokens: list[Token] | Token | None = Field(
        None,
        validation_alias=AliasChoices(AliasPath("text_config", "eos_token_id"), "eos_token_id"),
    )
    """The hash takes the language model's own, even where the outer config has others."""
    stated_hash: NgramHash | None = Field(None, alias="ple.hash")
    """A GGUF file has the hash's constants, and not the fields that they were drawn from."""

    def describe(self) -> ModelSpec:
        self._check_sizes()
        sizes: dict[str, Any] = {"count": self.hc_count, "rank": self.hc_lowrank, "norm": self.norm}
        ffn = replace(self.feed_forward(), normalise=self.norm_topk_prob)
        hyper, hashes, layers = HyperConnection(**sizes), self._hashes(), []
        for index, mixer in enumerate(self.mixers()):
            ngrams = None
            if isinstance(mixer, Attention):
                mixer = replace(mixer, indexer=self._indexer(mixer))
            elif index in hashes:
                ngrams = self._ngrams(hashes.pop(index))
            layers.append(LayerSpec(mixer, ffn, hyper=hyper, ngrams=ngrams))
        if hashes:
            raise CheckpointError(
                f"layer {min(hashes) + 1} is to have n-gram embeddings, but it is not a "
                "linear_attention layer of the model; correct that"
            )
        return replace(self.model(layers), final_norm=StreamMix(**sizes))

    def delta_rule(self) -> DeltaRule:
        return replace(super().delta_rule(), gate_activation=self.output_gate_type or "silu")

    def constants(self) -> dict[str, Sequence[int]]:
        return {
            f"model.layers.{layer}.{_NGRAMS}.{name}": values
            for layer, hash in self._hashes().items()
            for name, values in {
                "layer_multipliers": hash.multipliers,
                "ngram_heads_offsets": hash.offsets,
                "ngram_heads_vocab_sizes": hash.sizes,
            }.items()
        }

    def _check_sizes(self) -> None:
        require_multiple("hidden_size", self.hidden_size, 32)
        require_range("hc_count", self.hc_count, 2, 16)
        require_range("ple_conv_kernel_size", self.ple_conv_kernel_size, 2, 16)
        require_range("ngram_size", self.ngram_size, 2, 8)
        require_range("heads_per_ngram", self.heads_per_ngram, 1, 64)

    def _indexer(self, attention: Attention) -> Indexer:
        size, ratio = self.indexer_head_dim, self.indexer_compress_ratio
        turned = 2 * len(attention.rope.frequencies) if attention.rope else 0
        if size % 16 or not turned <= size <= 512:
            advice = f"it must be a multiple of 16, from the RoPE's {turned} up to 512"
            raise NotBuiltIn(f"indexer_head_dim={size}", advice)
        if 16 % ratio or self.indexer_budget % ratio:
            raise NotBuiltIn(f"indexer_compress_ratio={ratio}", "it must divide 16 and the budget")
        return Indexer(
            heads=self.indexer_n_heads,
            head_dim=size,
            block_size=ratio,
            top_k=self.indexer_budget // ratio,
            norm=self.norm,
        )

    def _ngrams(self, hash: NgramHash) -> NgramInput:
        size, heads = self.ple_embed_dim or self.hidden_size, len(hash.sizes)
        if size % heads:
            raise CheckpointError(
                f"ple_embed_dim ({size}) in config.json is not a multiple of the {heads} heads of "
                "n-grams; correct it"
            )
        rows = max(map(sum, zip(hash.offsets, hash.sizes, strict=True)))
        return NgramInput(
            hash=hash,
            table=TableShape(rows, size // heads),
            streams=self.hc_count,
            width=self.hidden_size,
            taps=self.ple_conv_kernel_size,
            dilation=self.ngram_size,
            norm=self.norm,
        )

    def _hashes(self) -> dict[int, NgramHash]:
        """By layer, counted from 0. Each head of each layer has the next prime as its size."""
        if not self.ple_layer_ids:
            return {}
        layers = sorted({number - 1 for number in self.ple_layer_ids})
        if self.stated_hash:
            return dict.fromkeys(layers, self.stated_hash)
        ends = [self.end_tokens] if isinstance(self.end_tokens, int) else self.end_tokens
        if not ends:
            raise CheckpointError("config.json lacks eos_token_id, which the n-grams need; add it")
        primes, hashes = _primes_from(self.ngram_vocab_size_base), {}
        for order, layer in enumerate(layers):
            sizes = tuple(islice(primes, (self.ngram_size - 1) * self.heads_per_ngram))
            draws = islice(_splitmix64(self.seed + 10007 * order), self.ngram_size)
            half = (2**63 - 1) // self.vocab_size // 2  # a product with a token then fits an int64
            hashes[layer] = NgramHash(
                multipliers=tuple(2 * (draw % half) + 1 for draw in draws),
                offsets=tuple(accumulate(sizes[:-1], initial=0)),
                sizes=sizes,
                end_token=ends[0],
            )
        return hashes


def _primes_from(start: int) -> Iterator[int]:
    return (n for n in count(max(start, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def _splitmix64(seed: int) -> Iterator[int]:
    """The outputs of the SplitMix64 generator, from its second on."""
    for step in count(2):
        x = (seed + step * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        yield x ^ x >> 31


class Qwen4Gguf(qwen3_5.Qwen35MoeGguf):
    architecture = "qwen4exp"
    fusions: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **qwen3_5.Qwen35MoeGguf.fusions,
        **{f"hc_{x}_down_inject": (f"hc_{x}_down", f"hc_{x}_inject") for x in ("attn", "ffn")},
    }

    streams: Size = Field(alias="hyper_connection.count")
    rank: Size = Field(alias="hyper_connection.low_rank")
    indexer_heads: Size = Field(alias="attention.indexer.head_count")
    indexer_head_dim: Size = Field(alias="attention.indexer.key_length")
    indexer_budget: Size = Field(alias="attention.indexer.top_k")
    compress_ratios: list[Count] | Count = Field(alias="attention.compress_ratios")

    ngram_layers: list[Count] = Field([], alias="ple.layers")
    ngram_size: Count = Field(0, alias="ple.ngram_size")
    heads_per_ngram: Count = Field(0, alias="ple.heads_per_ngram")
    ngram_taps: Size = Field(4, alias="ple.conv_kernel")
    multipliers: list[Annotated[int, Field(ge=0, lt=2**64)]] = Field(
        [], alias="ple.layer_multipliers"
    )
    offsets: list[Count] = Field([], alias="ple.head_offsets")
    sizes: list[Size] = Field([], alias="ple.head_vocab_sizes")
    end_token: Token | None = Field(None, alias="ple.eos_token_id")
    image_token: Token | None = Field(None, alias="ple.image_token_id")
    """Changes nothing for text."""
    embedding_length_per_layer_input: Count = 0

    def config_fields(self, vocab_size: int) -> dict[str, Any]:
        fields = super().config_fields(vocab_size)
        by_layer = zip(fields["layer_types"], self.per_layer(self.compress_ratios), strict=True)
        ratios = {ratio for kind, ratio in by_layer if kind == "full_attention"} or {1}
        if 0 in ratios or len(ratios) > 1:
            raise unsupported(
                f"attention.compress_ratios of {sorted(ratios)} in the attention layers",
                "convert the model again, or choose its safetensors checkpoint",
            )
        return fields | {
            "output_gate_type": "sigmoid",
            "hc_count": self.streams,
            "hc_lowrank": self.rank,
            "indexer_n_heads": self.indexer_heads,
            "indexer_kv_heads": 1,
            "indexer_head_dim": self.indexer_head_dim,
            "indexer_budget": self.indexer_budget,
            "indexer_compress_ratio": ratios.pop(),
            **(self._ngram_fields() if self.ngram_layers else {}),
        }

    def _ngram_fields(self) -> dict[str, Any]:
        if len(self.ngram_layers) > 1:
            raise inconsistent(f"{len(self.ngram_layers)} layers share one n-gram table")
        heads = (self.ngram_size - 1) * self.heads_per_ngram
        lengths = len(self.multipliers), len(self.offsets), len(self.sizes)
        size = heads * self.embedding_length_per_layer_input
        if lengths != (self.ngram_size, heads, heads) or self.end_token is None or not size:
            raise inconsistent("the keys of the n-gram embeddings are missing or disagree")
        return {
            "ple_layer_ids": [self.ngram_layers[0] + 1],
            "ple_embed_dim": size,
            "ple_conv_kernel_size": self.ngram_taps,
            "ngram_size": self.ngram_size,
            "heads_per_ngram": self.heads_per_ngram,
            "ple.hash": NgramHash(
                multipliers=tuple(self.multipliers),
                offsets=tuple(self.offsets),
                sizes=tuple(self.sizes),
                end_token=self.end_token,
            ),
        }


def _mix_tensors(block: str, safetensors: str, gguf: str) -> dict[str, Names]:
    modules = {
        "norm": "hc_norm",
        "down": "input_mix_weight_down",
        "up": "input_mix_weight_up",
        "inject": "block_inject_weight",
    }
    return {f"{block}.{k}": Names(f"{safetensors}.{v}", f"{gguf}_{k}") for k, v in modules.items()}


_TENSORS = {
    **qwen3_5.TENSORS,
    **_mix_tensors("mixer.hyper", "attn_hyper_connection", "hc_attn"),
    **_mix_tensors("ffn.hyper", "mlp_hyper_connection", "hc_ffn"),
    **_mix_tensors("final_norm", "model.hyper_connection_mixer", "output_hc"),
    "mixer.indexer.q": Names("self_attn.indexer.index_qk_proj", "indexer.q_proj"),
    "mixer.indexer.k": Names("self_attn.indexer.index_qk_proj", "indexer.k_proj"),
    "mixer.indexer.q_norm": Names("self_attn.indexer.q_layernorm", "indexer.q_norm"),
    "mixer.indexer.k_norm": Names("self_attn.indexer.k_layernorm", "indexer.k_norm"),
    "ngrams.table": Names(
        (f"{_NGRAMS}.ngram_embedding.shard_{{}}", f"{_NGRAMS}.ngram_embedding"),
        Place("per_layer_token_embd", in_layer=False),
    ),
    "ngrams.key": Names("ple.key_proj", "ple_key"),
    "ngrams.value": Names("ple.value_proj", "ple_value"),
    "ngrams.key_norm": Names("ple.norm_key", "ple_norm_key"),
    "ngrams.query_norm": Names("ple.norm_query", "ple_norm_query"),
    "ngrams.conv_norm": Names("ple.norm_conv", "ple_norm_conv"),
    "ngrams.conv": Names("ple.conv1d.weight", "ple_conv1d.weight"),
}

_family = partial(
    Family,
    config=Qwen4Config,
    tensors=_TENSORS,
    unused_tensors=qwen3_5.UNUSED_TENSORS,
    safetensors_norm_offset=1.0,
)

FAMILIES = (
    _family(
        "qwen4_exp",
        is_multimodal=True,
        tokenizer_class="Qwen3_5Tokenizer",
        ignores_stated_tokenizer=True,
    ),
    _family("qwen4_exp_text", gguf=Qwen4Gguf),
)
