"""The C code refuses every wrong shape and index. Its arrays here are exactly sized, so that under
`make sanitize` a kernel that strays past one is caught."""

import numpy as np
import pytest

from headway.backends.cpu import _kernels

WIDTH, HEADS, KV_HEADS, HEAD_DIM, INNER, PAGES, VOCAB = 32, 3, 1, 48, 48, 3, 64


def ints(*values):
    return np.array(values, np.int32)


def matrix(outputs, inputs, dtype="float16"):
    shape = (8, -(-outputs // 32), inputs * 4)
    data = np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float16).view(np.uint16)
    return dtype, data, None, None


def quantised(outputs, inputs, bits=8, scales=1, span=32):
    panels = -(-outputs // 32)
    steps = np.ones((panels, inputs // 32, 2, 32), np.int8) if span > 32 else None
    scales = np.full((panels, inputs // span, scales, 32), 0.001, np.float16).view(np.uint16)
    return "quantised", np.ones((bits, panels, inputs), np.uint32), scales, steps


def ones(size):
    return np.ones(size, np.float32)


def decoder(layer=None, dtype="float16", **changes):
    qkv = (HEADS + 2 * KV_HEADS) * HEAD_DIM
    parts = {
        "qkv": (matrix(qkv, WIDTH, dtype),),
        "o": matrix(WIDTH, HEADS * HEAD_DIM, dtype),
        "gate_up": matrix(2 * INNER, WIDTH, dtype),
        "down": matrix(WIDTH, INNER, dtype),
        "attention_norm": ones(WIDTH),
        "mlp_norm": ones(WIDTH),
        "post_attention_norm": ones(WIDTH),
        "post_mlp_norm": None,
        "qkv_bias": ones(qkv),
        "q_norm": ones(HEAD_DIM),
        "k_norm": ones(HEAD_DIM),
        "frequencies": ones(HEAD_DIM // 2),
        "cache": np.zeros((KV_HEADS, PAGES, 2, HEAD_DIM * 16), np.uint16),
        "window": 0,
    } | (layer or {})
    settings = {
        "variant": "portable",
        "activation": "silu",
        "threads": 2,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "heads": HEADS,
        "kv_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "pages": PAGES,
        "max_rows": 48,
        "max_context": 48,
        "norm_eps": 1e-5,
        "attention_scale": 0.1,
        "layers": (parts, parts),
        "final_norm": ones(WIDTH),
        "head": matrix(VOCAB, WIDTH, dtype),
    }
    return _kernels.Decoder(**settings | changes)


def step(**changes):
    arguments = {
        "hidden": np.ones((48, WIDTH), np.float32),
        "starts": ints(0),
        "counts": ints(48),
        "reads": ints(48),
        "pages": ints([2, 0, 1]),
        "first": 0,
        "end": 2,
        "pause_word": None,
        "pause_below": 0,
    }
    return list((arguments | changes).values())


MIXED = {"qkv": (quantised(144, WIDTH), matrix(48, WIDTH), quantised(48, WIDTH, 5, scales=2))}


@pytest.mark.parametrize("layer", [{}, MIXED], ids=["alike", "mixed"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_step_may_fill_every_limit(variant, dtype, layer):
    kernels, arguments = decoder(layer, dtype, variant=variant), step()
    assert kernels.run(*arguments) == 2
    logits, tokens = np.empty((48, VOCAB), np.float32), np.empty(48, np.int32)
    kernels.logits(logits, arguments[0])
    kernels.sample(tokens, logits, np.tile(np.float32([1, 999, 0.9, 0, 1 - 2**-24]), (48, 1)))
    assert ((tokens >= 0) & (tokens < VOCAB)).all()


READ_ONLY = np.ones((48, WIDTH), np.float32)
READ_ONLY.flags.writeable = False
MISALIGNED = np.zeros(5, np.uint8)[1:].view(np.int32)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden": np.ones((47, WIDTH), np.float32)}, "add up"),
        ({"hidden": np.ones((48, WIDTH + 1), np.float32)}, "hidden must have size 32 on axis 1"),
        ({"hidden": np.ones((48, WIDTH))}, "hidden must have format 'f'"),
        ({"hidden": np.ones((48, 2 * WIDTH), np.float32)[:, ::2]}, "contiguous"),
        ({"hidden": READ_ONLY}, "read-only"),
        ({"starts": ints(-1)}, "out of range"),
        ({"starts": ints(1)}, "past max_context"),
        ({"starts": ints(2**31 - 1)}, "past max_context"),
        ({"starts": ints(0, 0)}, "starts must have size 1"),
        ({"starts": MISALIGNED}, "format|aligned"),
        ({"counts": ints(0), "reads": ints(0)}, "out of range"),
        ({"reads": ints(49)}, "reads"),
        ({"reads": ints(-1)}, "reads"),
        ({"pages": ints([0, 1])}, "past its pages"),
        ({"pages": ints([0, 1, 3])}, "page is out of range"),
        ({"pages": ints([0, -1, 2])}, "page is out of range"),
        ({"pages": ints(0, 1, 2)}, "2 dimensions"),
        ({"first": -1}, "layers"),
        ({"end": 3}, "layers"),
        ({"pause_word": ints()}, "pause_word"),
    ],
)
def test_a_wrong_step_is_refused(changes, cause):
    with pytest.raises(ValueError, match=cause):
        decoder().run(*step(**changes))


def test_more_rows_than_the_scratch_holds_are_refused():
    small = decoder(max_rows=47)
    with pytest.raises(ValueError, match="max_rows"):
        small.run(*step())
    with pytest.raises(ValueError, match="max_rows"):
        small.logits(np.empty((48, VOCAB), np.float32), step()[0])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"variant": "AVX-1024"}, "variant"),
        ({"dtype": "int8"}, "dtype"),
        ({"dtype": "float32"}, "format 'f'"),
        ({"activation": "relu"}, "activation"),
        ({"threads": 0}, "threads"),
        ({"hidden_size": 2**31 - 1}, "hidden_size"),
        ({"kv_heads": 0}, "kv_heads"),
        ({"kv_heads": 2}, "kv_heads"),
        ({"head_dim": 24}, "head_dim"),
        ({"head_dim": 272}, "head_dim"),
        ({"pages": PAGES + 1}, "cache"),
        ({"max_context": 0}, "max_context"),
        ({"layers": ()}, "layer"),
        ({"layers": (None,)}, "dict"),
        ({"head": matrix(0, WIDTH)}, "panels"),
        ({"layer": {"down": matrix(WIDTH, INNER - 2)}}, "down"),
        ({"layer": {"q_norm": ones(HEAD_DIM - 1)}}, "q_norm"),
        ({"layer": {"qkv": MIXED["qkv"][:2]}}, "1 or 3"),
        ({"layer": {"down": quantised(WIDTH, INNER)}}, "whole blocks"),
        ({"head": quantised(VOCAB, WIDTH, 6, span=256)}, "whole blocks"),
        ({"head": quantised(VOCAB, WIDTH, 6)}, "no kernel"),
        ({"head": quantised(VOCAB, WIDTH, 7)}, "no kernel"),
        ({"head": quantised(VOCAB, WIDTH, 8, scales=2)}, "no kernel"),
        ({"head": quantised(VOCAB, WIDTH, scales=0)}, "no kernel"),
        ({"head": matrix(VOCAB, WIDTH, "int16")}, "no int16"),
        ({"head": matrix(VOCAB, WIDTH)[1]}, "tuple"),
        ({"layer": {"window": -1}}, "window"),
    ],
)
def test_a_wrong_model_is_refused(changes, cause):
    with pytest.raises(ValueError, match=cause):
        decoder(**changes)


@pytest.mark.parametrize("column", range(5))
@pytest.mark.parametrize("value", [-1, np.nan])
def test_a_wrong_draw_is_refused(column, value):
    draws = np.float32([[1, 0, 1, 0, 0.5]])
    draws[0, column] = value
    with pytest.raises(ValueError, match="draw"):
        decoder().sample(ints(0), np.zeros((1, VOCAB), np.float32), draws)


def test_outputs_of_the_wrong_size_are_refused():
    with pytest.raises(ValueError, match="out must have size 48"):
        decoder().logits(np.empty((47, VOCAB), np.float32), step()[0])
    with pytest.raises(ValueError, match="tokens must have size 2"):
        decoder().sample(ints(0), np.zeros((2, VOCAB), np.float32), np.zeros((2, 5), np.float32))
