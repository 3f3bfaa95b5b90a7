"""The block loop on a model that no family has, against the blocks' definitions in NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from headway.backends.cpu.memory import allocate_cache
from headway.backends.cpu.model import CpuModel
from headway.models.blocks.attention import Attention, Rope, SlidingAttention
from headway.models.blocks.basic import LayerNorm, RMSNorm
from headway.models.blocks.feed_forward import Dense
from headway.models.spec import Embedding, LayerSpec, LMHead, ModelSpec
from tests.backends.cpu.layers import random_tensors, rms_normed
from tests.backends.cpu.passes import batch

WIDTH, VOCAB = 64, 96
TOKENS = np.random.default_rng(0).integers(0, VOCAB, 40)
RMS, LAYER = RMSNorm(1e-3), LayerNorm(1e-2)


def attention(kind, heads, kv_heads, head_dim, **rest):
    rope = Rope(tuple(0.7 ** np.arange(head_dim // 2)))
    return kind(heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=0.2, rope=rope, **rest)


SPEC = ModelSpec(
    vocab_size=VOCAB,
    hidden_size=WIDTH,
    max_len=48,
    embedding=Embedding(VOCAB, scale=3.0, norm=RMS),
    layers=(
        LayerSpec(attention(Attention, 1, 1, 16), Dense(24, "silu", bias=True), after_sum=RMS),
        LayerSpec(
            attention(SlidingAttention, 6, 2, 48, window=5, qk_norm=RMS, qkv_bias=True),
            Dense(200, "gelu_tanh", gated=False, bias=True),
            before=LAYER,
            after=LAYER,
            residual_scale=0.5,
        ),
        LayerSpec(
            replace(attention(Attention, 2, 2, 32, causal=False, o_bias=True), rope=None),
            Dense(72, "silu"),
            before=RMS,
            after_sum=LAYER,
            residual_scale=0.25,
        ),
    ),
    final_norm=LAYER,
    head=LMHead(VOCAB, scale=0.125),
)


class RandomWeights:
    """The same arrays on every call. The head is tied."""

    def embedding(self):
        return random_tensors(SPEC.embedding, WIDTH)

    def layer(self, index):
        return random_tensors(SPEC.layers[index], WIDTH)

    def final_norm(self):
        return random_tensors(SPEC.final_norm, WIDTH)

    def head(self):
        return None


def norm(kind, tensors, prefix, x):
    if kind is None:
        return x
    x = rms_normed(x - x.mean(-1, keepdims=True) * isinstance(kind, LayerNorm), kind.eps)
    return x * tensors[prefix + "weight"] + tensors.get(prefix + "bias", 0)


def linear(tensors, name, x):
    return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)


def attend(block, tensors, x):
    positions = np.arange(len(x))

    def heads(name):
        y = linear(tensors, f"mixer.{name}", x).reshape(len(x), -1, block.head_dim)
        if name != "v":
            y = norm(block.qk_norm, tensors, f"mixer.{name}_norm.", y)
        if name != "v" and block.rope:
            real, imaginary = np.split(y, 2, axis=-1)
            y = (real + 1j * imaginary) * np.exp(
                1j * positions[:, None, None] * block.rope.frequencies
            )
            y = np.concatenate([y.real, y.imag], axis=-1)
        return y.repeat(block.heads // y.shape[1], axis=1)

    back = positions[:, None] - positions
    visible = ((back >= 0) | (not block.causal)) & (back < getattr(block, "window", np.inf))
    weights = np.exp(np.einsum("qhd,khd->hqk", heads("q"), heads("k")) * block.scale) * visible
    mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), heads("v"))
    return linear(tensors, "mixer.o", mixed.reshape(len(x), -1))


def feed_forward(block, tensors, x):
    y = linear(tensors, "ffn.gate" if block.gated else "ffn.up", x)
    u = y / 2 if block.activation == "silu" else (2 / np.pi) ** 0.5 * (y + 0.044715 * y**3)
    y = y * (1 + np.tanh(u)) / 2
    return linear(tensors, "ffn.down", y * linear(tensors, "ffn.up", x) if block.gated else y)


def expected_logits():
    weights = RandomWeights()
    table = weights.embedding()["tokens.weight"].astype(np.float64)
    x = norm(SPEC.embedding.norm, weights.embedding(), "norm.", table[TOKENS] * 3)
    for index, layer in enumerate(SPEC.layers):
        tensors = weights.layer(index)
        for name, run, block in [("mixer", attend, layer.mixer), ("ffn", feed_forward, layer.ffn)]:
            y = run(block, tensors, norm(layer.before, tensors, f"{name}.before.", x))
            x = x + layer.residual_scale * norm(layer.after, tensors, f"{name}.after.", y)
            x = norm(layer.after_sum, tensors, f"{name}.after_sum.", x)
    return norm(SPEC.final_norm, weights.final_norm(), "", x) @ table.T * SPEC.head.scale


def logits(variant, dtype, runs, output_rows=None):
    caches = [allocate_cache(layer.mixer, 3) for layer in SPEC.layers]
    limits = {"threads": 2, "max_rows": 40, "max_context": 48}
    model = CpuModel(SPEC, RandomWeights(), caches, variant=variant, dtype=dtype, **limits)
    work, hidden = batch((TOKENS, 0, [2, 0, 1])), np.empty((len(TOKENS), WIDTH), np.float32)
    model.embed(hidden, work.tokens)
    for layers in runs:
        assert model.run(hidden, work, output_rows, layers, None) == layers.stop
    out = np.empty((len(TOKENS), VOCAB), np.float32)
    model.kernels.logits(out, hidden)
    return out


def test_layers_of_different_sizes_norms_and_scales_follow_their_definitions(variant):
    np.testing.assert_allclose(logits(variant, None, [range(3)]), expected_logits(), atol=1e-3)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_any_rows_get_the_same_bits_a_layer_at_a_time(variant, dtype):
    rows = np.array([0, 17, 18, 39], np.int32)
    apart = logits(variant, dtype, [range(index, index + 1) for index in range(3)], rows)
    np.testing.assert_array_equal(apart[: len(rows)], logits(variant, dtype, [range(3)])[rows])
