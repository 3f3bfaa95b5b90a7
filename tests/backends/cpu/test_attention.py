"""Every kind and option of attention, against its definition in NumPy and against itself."""

from dataclasses import replace
from functools import cache
from itertools import product
from unittest.mock import Mock

import numpy as np
import pytest

from headway.backends.cpu._kernels import variants
from headway.backends.cpu.blocks import attention as attention_blocks
from headway.backends.cpu.blocks.attention import CACHE_DTYPES, allocate_pages
from headway.backends.cpu.memory import cache_layout
from headway.models.blocks.attention import (
    Attention,
    Indexer,
    LatentAttention,
    Rope,
    SlidingAttention,
)
from headway.models.blocks.basic import RMSNorm
from headway.models.blocks.feed_forward import Dense
from headway.models.spec import LayerSpec
from tests.backends.cpu.layers import open_layers, random_tensors, rms_normed, sigmoid
from tests.backends.cpu.passes import batch

WIDTH, LENGTH = 64, 600
INPUT = np.random.default_rng(0).normal(size=(LENGTH, WIDTH)).astype(np.float32)
PAGES = np.random.default_rng(0).permutation(40)
NORM = RMSNorm(1e-2)


def rope(pairs, magnitude=1.0):
    return Rope(tuple(np.float32(0.7) ** np.arange(pairs)), magnitude=magnitude)


def attention(heads, kv_heads, head_dim, **options):
    kind = SlidingAttention if "window" in options else Attention
    scale = 2 * head_dim**-0.5
    return kind(heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=scale, **options)


def indexer(heads, head_dim, **sizes):
    return Indexer(heads=heads, head_dim=head_dim, **sizes, norm=NORM)


GATED = attention(8, 2, 256, rope=rope(32, 1.2), qk_norm=NORM, output_gate=True)
WIDE = attention(3, 1, 512, rope=rope(256), qk_norm=NORM, v_norm=NORM, k_as_v=True)
WINDOWED = attention(4, 2, 48, rope=rope(5), window=300, v_norm=NORM, qkv_bias=True)
LATENT = LatentAttention(
    heads=5,
    q_rank=96,
    kv_rank=128,
    plain_dim=64,
    value_dim=96,
    scale=0.2,
    rope=rope(16, 1.2),
    norm=NORM,
)
CASES = {
    "latent": [LATENT],
    "more heads than a tile": [replace(LATENT, heads=53, kv_rank=32, plain_dim=32, value_dim=32)],
    "sparse": [replace(GATED, head_dim=80, indexer=indexer(4, 128, block_size=4, top_k=70))],
    "very sparse": [
        attention(2, 1, 16, rope=rope(4), indexer=indexer(3, 16, block_size=8, top_k=3))
    ],
    "gated": [GATED],
    "sinks": [
        attention(16, 2, 64, rope=rope(32), sinks=True, window=20, o_bias=True),
        attention(2, 2, 16, sinks=True),
    ],
    "shared": [WIDE, WINDOWED, replace(WIDE, shares_kv=2), replace(WINDOWED, shares_kv=2)],
}


def layer_of(mixer):
    return LayerSpec(mixer, Dense(16, "silu"))


def layer_tensors(mixer, index):
    """The feed-forward network adds nothing."""
    tensors = random_tensors(layer_of(mixer), WIDTH, seed=index)
    tensors["ffn.down.weight"][:] = 0
    return tensors


class Definition:
    """One layer's mixer in float64. Arrays are (position, head, column)."""

    def __init__(self, block, tensors):
        self.block = block
        self.is_clear = np.ones(LENGTH, bool)
        self.tensors = {name.removeprefix("mixer."): tensor for name, tensor in tensors.items()}

    def linear(self, name, x, size=None):
        y = x.reshape(len(x), -1) @ self.tensors[f"{name}.weight"].T
        y += self.tensors.get(f"{name}.bias", 0)
        return y.reshape(len(x), -1, size) if size else y

    def norm(self, norm, name, x):
        if norm is None:
            return x
        weight = self.tensors[f"{name}.weight"] if name else 1
        return rms_normed(x, norm.eps) * weight

    def rotate(self, x, step=1):
        if (rope := self.block.rope) is None:
            return x
        real, imaginary, rest = np.split(x, len(rope.frequencies) * np.array([1, 2]), axis=-1)
        angles = step * np.arange(len(x))[:, None, None] * rope.frequencies
        turned = (real + 1j * imaginary) * np.exp(1j * angles) * rope.magnitude
        return np.concatenate([turned.real, turned.imag, rest], axis=-1)

    def attend(self, q, k, v, visible):
        k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        weights = np.exp(q.swapaxes(0, 1) @ k.transpose(1, 2, 0) * self.block.scale) * visible
        sinks = np.exp(self.tensors.get("sinks", np.array([-np.inf])))[:, None, None]
        weights /= weights.sum(-1, keepdims=True) + sinks
        return (weights @ v.swapaxes(0, 1)).swapaxes(0, 1)

    def attention(self, x, earlier):
        block, size = self.block, self.block.head_dim
        if block.shares_kv:
            self.k, self.v = earlier[-block.shares_kv].k, earlier[-block.shares_kv].v
        else:
            self.k = self.rotate(self.norm(block.qk_norm, "k_norm", self.linear("k", x, size)))
            self.v = self.norm(block.v_norm, "", self.linear("k" if block.k_as_v else "v", x, size))
        q = self.rotate(self.norm(block.qk_norm, "q_norm", self.linear("q", x, size)))
        visible = np.tri(len(x)) - np.tri(len(x), k=-getattr(block, "window", len(x)))
        y = self.attend(q, self.k, self.v, visible * self.chosen(x) if block.indexer else visible)
        if block.output_gate:
            y *= sigmoid(self.linear("gate", x, size))
        return self.linear("o", y)

    def chosen(self, x):
        """Whether the indexer lets each position see each other. Also notes the close calls."""
        indexer, positions = self.block.indexer, np.arange(len(x))
        q, k = (self.linear(f"indexer.{name}", x, indexer.head_dim) for name in "qk")
        k = k.reshape(-1, indexer.block_size, indexer.head_dim).mean(1, keepdims=True)
        q = self.rotate(self.norm(indexer.norm, "indexer.q_norm", q))
        k = self.rotate(self.norm(indexer.norm, "indexer.k_norm", k), indexer.block_size)
        complete = np.arange(len(k)) < (positions[:, None] + 1) // indexer.block_size
        scores = np.where(complete, np.maximum(q @ k[:, 0].T, 0).sum(1), -1)
        ranks = np.argsort(-scores, kind="stable").argsort()
        worst_in, best_out = scores[ranks == indexer.top_k - 1], scores[ranks == indexer.top_k]
        self.is_clear = (worst_in <= 0) | (worst_in - best_out > 1e-3 * scores.max(1))
        return ((ranks < indexer.top_k) | ~complete).repeat(indexer.block_size, axis=1)

    def latent_attention(self, x):
        """Gives each head its own keys and values, which the kernels never do."""
        block = self.block
        q = self.norm(block.norm, "q_norm", self.linear("q_a", x))
        q = self.linear("q_b", q, block.plain_dim + block.rope_dim)
        q_plain, q_turned = np.split(q, [block.plain_dim], axis=-1)
        latent, k_turned = np.split(self.linear("kv_a", x), [block.kv_rank], axis=-1)
        latent = self.norm(block.norm, "kv_norm", latent)
        k_plain = (latent @ self.tensors["k_b.weight"]).swapaxes(0, 1)
        v = (latent @ self.tensors["v_b.weight"].swapaxes(1, 2)).swapaxes(0, 1)
        q = np.concatenate([q_plain, self.rotate(q_turned)], axis=-1)
        k = np.concatenate([k_plain, self.rotate(k_turned[:, None]).repeat(block.heads, 1)], -1)
        return self.linear("o", self.attend(q, k, v, np.tri(len(x))))


@cache
def expected(case):
    """The output, and the rows whose choice of blocks does not hang on a rounding."""
    x, earlier = INPUT.astype(np.float64), []
    for index, mixer in enumerate(CASES[case]):
        layer = Definition(mixer, layer_tensors(mixer, index))
        is_latent = isinstance(mixer, LatentAttention)
        x = x + (layer.latent_attention(x) if is_latent else layer.attention(x, earlier))
        earlier.append(layer)
    return x, layer.is_clear


def open_model(mixers, variant="portable", threads=2, dtype="int16", tensors=None):
    layers, caches = tuple(map(layer_of, mixers)), []
    for layer in layers:
        if layer.shares_kv:
            caches.append(caches[-layer.shares_kv])
            continue
        # On the heap, where `make sanitize` sees its ends. A stale slot shows: -1 makes its scales
        # NaN, and float16 is as large as the kernels store.
        pages = allocate_pages(layer.mixer, len(PAGES) + 2, dtype)
        caches.append(np.full_like(pages, 65504 if dtype == "float16" else -1))
    tensors = tensors or [layer_tensors(mixer, index) for index, mixer in enumerate(mixers)]
    options = {"variant": variant, "threads": threads, "rows": LENGTH}
    return open_layers(layers, tensors, caches, width=WIDTH, **options)


def run(model, *parts, output_rows=None):
    """Each part is (rows of INPUT, pages)."""
    hidden = np.concatenate([INPUT[rows] for rows, _ in parts])
    work = batch(*[(rows, rows.start, pages) for rows, pages in parts])
    model.run(hidden, work, output_rows, range(len(model.spec.layers)), None)
    return hidden


@pytest.mark.parametrize(
    ("case", "dtype"),
    [*product(CASES, ["int16", "int8"]), ("sinks", "float16"), ("shared", "float16")],
)
def test_attention_follows_its_definition_with_the_same_bits_in_any_batch(case, dtype, variant):
    whole = run(open_model(CASES[case], variant, 1, dtype), (range(LENGTH), PAGES))
    output, is_clear = expected(case)
    assert is_clear.mean() > 0.6
    if dtype == "int8":  # an indexer then has more close calls, which can change a whole row
        errors = abs(whole - output).max(axis=1)
        assert np.quantile(errors, 0.9 if "sparse" in case else 1) < 0.15
        assert np.median(errors) < 0.04
    else:
        np.testing.assert_allclose(whole[is_clear], output[is_clear], atol=0.01)

    model, start = open_model(CASES[case], variant, 3, dtype), 0
    for count in [1, 2, 37, 215, 1, 1, 3, 250, 1, 2, 1, 85, 1]:
        rows, others = range(start, start + count), count % 7 + 1
        outputs = np.int32(sorted({others, others + count // 2, others + count - 1}))
        hidden = run(model, (range(others), [40, 41]), (rows, PAGES), output_rows=outputs)
        np.testing.assert_array_equal(hidden[: len(outputs)], whole[rows][outputs - others])
        start += count


@pytest.mark.parametrize("case", ["gated", "latent", "sinks"])
def test_any_number_of_threads_gives_the_same_bits(case):
    """Many threads make smaller tiles, and share the spans of more of them."""
    steps = [range(540), range(540, 560), range(560, 564), range(564, 565)]
    outputs = []
    for threads in (1, 2, 16, 128):
        model = open_model(CASES[case], variants()[0], threads)
        outputs.append(np.concatenate([run(model, (rows, PAGES)) for rows in steps]))
        np.testing.assert_array_equal(outputs[-1], outputs[0])


@pytest.mark.parametrize("dtype", ["int16", "int8", "float16"])
def test_a_later_row_that_is_not_finite_leaves_the_earlier_ones_alone(dtype, variant):
    """As a draft that will be rejected must."""
    model, hidden = open_model(CASES["sinks"], variant, dtype=dtype), INPUT[:7].copy()
    hidden[5:] = [[np.inf], [np.nan]]
    model.run(hidden, batch((range(7), 0, PAGES)), None, range(2), None)
    np.testing.assert_array_equal(hidden[:5], run(model, (range(5), PAGES)))
    assert np.isfinite(hidden).all(axis=1).tolist() == 5 * [True] + 2 * [False]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kv_cache_dtype", CACHE_DTYPES)
def test_a_page_takes_the_memory_that_is_planned_for_it(case, kv_cache_dtype, monkeypatch):
    reserve = Mock(wraps=attention_blocks.reserve)
    monkeypatch.setattr(attention_blocks, "reserve", reserve)
    open_model(CASES[case], dtype=CACHE_DTYPES[kv_cache_dtype])
    planned = cache_layout(map(layer_of, CASES[case]), kv_cache_dtype).bytes_for(len(PAGES) + 2)
    assert sum(call.args[0] for call in reserve.call_args_list) == planned


def test_the_largest_sums_fit_32_bits_and_a_huge_value_costs_the_others_nothing(variant):
    """All keys and queries are parallel, and each value is one column."""
    mixer, rows = attention(1, 1, 512), 256
    tensors = {name: 0 * tensor for name, tensor in layer_tensors(mixer, 0).items()}
    tensors["mixer.q.weight"][:, 0] = tensors["mixer.k.weight"][:, 1] = 1
    tensors["mixer.v.weight"][0, 2] = tensors["mixer.o.weight"][3, 0] = 1
    hidden = np.zeros((rows, WIDTH), np.float32)
    scores, values = INPUT[:rows, :2].T + np.float32([[0], [5]])
    scores[1], values[1] = -20, 1e8
    hidden[:, :3] = np.transpose([np.full(rows, 1 / (512 * mixer.scale)), scores, values])
    model = open_model([mixer], variant, tensors=[tensors])
    model.run(hidden, batch((range(rows), 0, PAGES)), None, range(1), None)
    weights = np.exp(np.float64(scores))
    np.testing.assert_allclose(hidden[:, 3], (weights * values).cumsum() / weights.cumsum(), 0.01)


def test_an_outlier_among_the_keys_columns_costs_the_others_little_in_int8():
    """As in Qwen2.5. The bias adds the same to all of a query's scores, so it changes no weight."""
    mixer = attention(2, 1, 128, qkv_bias=True)
    tensors = layer_tensors(mixer, 0)
    exact = run(open_model([mixer], tensors=[tensors]), (range(LENGTH), PAGES))
    tensors["mixer.k.bias"][5] = 100
    rounded = run(open_model([mixer], dtype="int8", tensors=[tensors]), (range(LENGTH), PAGES))
    assert abs(rounded - exact).mean() < 0.03


@pytest.mark.parametrize(
    ("mixer", "cause"),
    [
        (replace(LATENT, kv_rank=48), "kv_rank must be a multiple of 32"),
        (replace(LATENT, plain_dim=2048), "plain_dim"),
        (replace(LATENT, rope=rope(8)), "multiple of 16 frequencies"),
        (replace(LATENT, kv_rank=1024), "frequencies must fit"),
        (replace(GATED, indexer=indexer(1, 64, block_size=3, top_k=1)), "divide 16"),
        (replace(GATED, indexer=indexer(1, 64, block_size=4, top_k=0)), "top_k"),
        (replace(GATED, indexer=indexer(1, 48, block_size=4, top_k=1)), "frequencies must fit"),
        (replace(WINDOWED, indexer=indexer(1, 64, block_size=4, top_k=1)), "no window"),
    ],
)
def test_a_block_that_the_kernels_cannot_run_is_refused(mixer, cause):
    with pytest.raises(ValueError, match=cause):
        open_model([mixer])
