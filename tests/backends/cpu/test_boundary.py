"""The C code refuses every wrong shape and index. The arrays here are exactly sized, so that
`make sanitize` catches a kernel that strays past one."""

import numpy as np
import pytest

from headway.backends.cpu import _kernels
from headway.checkpoints.quantised import ENCODINGS

WIDTH, HEADS, KV_HEADS, HEAD_DIM, INNER, PAGES, VOCAB = 32, 3, 1, 48, 48, 3, 64


def ints(*values):
    return np.array(values, np.int32)


def matrix(outputs, inputs, dtype="float16"):
    shape = (8, -(-outputs // 32), inputs * 4)
    data = np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float16).view(np.uint16)
    return dtype, data, None, None


def quantised(outputs, inputs, name="Q8_0", grid=None):
    encoding = ENCODINGS[name]
    shape = (2, -(-outputs // 32), inputs // encoding.weights * encoding.nbytes * 16)
    return name, np.full(shape, 8, np.uint8), None, grid


def ones(size):
    return np.ones(size, np.float32)


def linear(weight, bias=None):
    return {"weight": weight, "bias": bias}


def rms(size):
    return {"kind": "rms", "eps": 1e-5, "weight": ones(size)}


def layer_norm(size):
    return rms(size) | {"kind": "layer", "bias": ones(size)}


def rope(pairs):
    return {"frequencies": ones(pairs), "magnitude": 1.0}


def head(weight):
    return linear(weight) | {"norm": rms(WIDTH), "scale": 1.0}


def cache(pages):
    return np.zeros((KV_HEADS, pages, (2 * HEAD_DIM + 2) * 16), np.int16)


def transformer(mixer=(), ffn=(), dtype="float16", variant="portable", **changes):
    branch = {"before": rms(WIDTH), "after": None, "after_sum": None, "residual_scale": 1.0}
    attention = branch | {
        "kind": "attention",
        "heads": HEADS,
        "kv_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "scale": 0.1,
        "causal": True,
        "window": 0,
        "qkv": (
            linear(matrix(HEADS * HEAD_DIM, WIDTH, dtype), ones(160)),
            *2 * [linear(matrix(KV_HEADS * HEAD_DIM, WIDTH, dtype))],
        ),
        "o": linear(matrix(WIDTH, HEADS * HEAD_DIM, dtype)),
        "q_norm": rms(HEAD_DIM),
        "k_norm": rms(HEAD_DIM),
        "v_norm": None,
        "rope": rope(HEAD_DIM // 2),
        "sinks": ones(HEADS),
        "output_gate": False,
        "k_as_v": False,
        "shares_kv": False,
        "cache": cache(PAGES),
        "cache_dtype": "int16",
        "after": rms(WIDTH),
    }
    dense = branch | {
        "kind": "dense",
        "intermediate_size": INNER,
        "activation": "silu",
        "gated": True,
        "gate": None,
        "up": linear(matrix(2 * INNER, WIDTH, dtype)),
        "down": linear(matrix(WIDTH, INNER, dtype)),
    }
    layer = {"mixer": attention | dict(mixer), "ffn": dense | dict(ffn)}
    settings = {
        "threads": 2,
        "max_rows": 48,
        "max_context": 48,
        "hidden_size": WIDTH,
        "embedding_norm": None,
        "layers": (layer, layer),
        "head": head(matrix(VOCAB, WIDTH, dtype)),
    }
    return _kernels.Transformer(variant, **settings | changes)


def step(**changes):
    arguments = {
        "hidden": np.ones((48, WIDTH), np.float32),
        "starts": ints(0),
        "counts": ints(48),
        "pages": ints([2, 0, 1]),
        "window_pages": None,
        "read_slots": None,
        "write_slots": None,
        "output_rows": ints(*range(48)),
        "first": 0,
        "end": 2,
        "pause_word": None,
        "pause_below": 0,
    }
    return list((arguments | changes).values())


MIXED = (quantised(144, WIDTH), matrix(48, WIDTH), quantised(48, WIDTH, "Q5_1"))
SHORT_GRID = head(quantised(VOCAB, 256, "IQ3_S", np.ones(256, np.uint32))) | {"norm": rms(256)}
NETWORK = {
    "intermediate_size": INNER,
    "activation": "clamped_swiglu",
    "alpha": 1.0,
    "limit": 7.0,
    "gated": True,
    "gate": linear(quantised(INNER, WIDTH)),
    "up": linear(matrix(INNER, WIDTH)),
    "down": linear(matrix(WIDTH, INNER)),
}
EXPERTS = {
    "kind": "experts",
    "top_k": 2,
    "scoring": "softmax",
    "normalise": True,
    "sum_eps": 0.0,
    "scale": 1.0,
    "router": linear(matrix(3, WIDTH)),
    "selection_bias": ones(3),
    "expert_scales": ones(3),
    "experts": 3 * (NETWORK,),
    "shared": NETWORK,
    "shared_gate": linear(matrix(1, WIDTH)),
}
BOTH = {"kind": "dense_and_experts", "dense": NETWORK, "experts": EXPERTS} | dict.fromkeys(
    ("dense_after", "router_before", "experts_before", "experts_after"), rms(WIDTH)
)
POST_NORM = {"before": None, "after_sum": layer_norm(WIDTH)}
LAYERS = {
    "alike": {},
    "mixed": {"mixer": {"qkv": tuple(map(linear, MIXED))}},
    "experts": {"ffn": EXPERTS},
    "dense and experts": {"ffn": BOTH},
    "encoder": {
        "mixer": POST_NORM | {"causal": False, "rope": None},
        "ffn": POST_NORM | {"gated": False, "up": linear(matrix(INNER, WIDTH), ones(64))},
        "embedding_norm": layer_norm(WIDTH),
    },
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_step_may_fill_every_limit(variant, dtype, layer):
    kernels, arguments = transformer(**LAYERS[layer], dtype=dtype, variant=variant), step()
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
        ({"counts": ints(0)}, "out of range"),
        ({"counts": ints(48).astype(np.int64)}, "format"),
        ({"output_rows": ints(48)}, "output_rows"),
        ({"output_rows": ints(-1)}, "output_rows"),
        ({"output_rows": ints(3, 3)}, "output_rows"),
        ({"output_rows": ints(3).astype(np.int64)}, "output_rows must have format 'i'"),
        ({"window_pages": ints([0, 1, 2]).astype(np.int64)}, "window_pages must have format 'i'"),
        ({"window_pages": ints([0], [0])}, "window_pages must have size 1"),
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
        transformer().run(*step(**changes))


def test_a_sliding_layer_has_its_own_table_checked_from_its_window_on():
    kernels = transformer({"window": 16, "cache": cache(2)})
    decode = {
        "hidden": ones((1, WIDTH)),
        "starts": ints(40),
        "counts": ints(1),
        "output_rows": None,
    }
    assert kernels.run(*step(**decode, window_pages=ints([-1, 1, 0]))) == 2
    with pytest.raises(ValueError, match="page is out of range"):
        kernels.run(*step(**decode, window_pages=ints([0, 2, 1])))
    with pytest.raises(ValueError, match="past its pages"):
        kernels.run(*step(**decode, window_pages=ints([0, 1])))
    with pytest.raises(ValueError, match="page is out of range"):  # `pages` stands in for None
        kernels.run(*step(**decode, pages=ints([0, 2, 1])))


def test_more_rows_than_the_scratch_holds_are_refused():
    small = transformer(max_rows=47)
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
        ({"threads": 0}, "threads"),
        ({"hidden_size": 2**31 - 1}, "hidden_size"),
        ({"hidden_size": 16, "embedding_norm": layer_norm(WIDTH)}, "multiple of 32"),
        ({"threads_of": "other"}, "threads_of"),
        ({"input": linear(matrix(WIDTH, 2 * WIDTH))}, "three widths"),
        ({"input": linear(matrix(WIDTH, WIDTH)), "per_layer_values": 2 * WIDTH}, "input must"),
        ({"max_rows": 0}, "max_rows"),
        ({"max_context": 0}, "max_context"),
        ({"layers": ()}, "a layer"),
        ({"layers": []}, "tuple"),
        ({"layers": (None,)}, "dict"),
        ({"mixer": {"kind": "convolution"}}, "no kind 'convolution'"),
        ({"mixer": {"heads": 0}}, "heads"),
        ({"mixer": {"kv_heads": 0}}, "kv_heads"),
        ({"mixer": {"kv_heads": 2}}, "kv_heads"),
        ({"mixer": {"head_dim": 8}}, "head_dim"),
        ({"mixer": {"head_dim": 24}}, "head_dim"),
        ({"mixer": {"head_dim": 1040}}, "head_dim"),
        ({"mixer": {"rope": rope(HEAD_DIM // 2 + 1)}}, "frequencies"),
        ({"mixer": {"sinks": ones(HEADS - 1)}}, "sinks"),
        ({"mixer": {"output_gate": True}}, "each of its parts"),
        ({"mixer": {"cache": cache(PAGES)[..., :16].copy()}}, "cache"),
        ({"mixer": {"cache": cache(0)}}, "cache"),
        ({"mixer": {"cache_dtype": "int8"}}, "cache must have format"),
        ({"mixer": {"q_norm": rms(HEAD_DIM - 1)}}, "q_norm"),
        ({"mixer": {"k_norm": layer_norm(HEAD_DIM)}}, "RMS"),
        ({"mixer": {"qkv": tuple(map(linear, MIXED[:2]))}}, "each of its parts"),
        ({"mixer": {"window": -1}}, "window"),
        ({"mixer": {"window": 8, "causal": False}}, "window"),
        ({"ffn": {"activation": "relu"}}, "activation"),
        ({"ffn": {"intermediate_size": 192}}, "up must have size"),
        ({"ffn": {"down": linear(matrix(WIDTH, INNER - 2))}}, "down"),
        ({"ffn": {"down": linear(matrix(WIDTH, INNER), ones(WIDTH - 1))}}, "down"),
        ({"ffn": {"down": linear(quantised(WIDTH, INNER))}}, "whole blocks"),
        ({"ffn": NETWORK | {"gated": False}}, "needs a gate"),
        ({"ffn": NETWORK | {"gate": linear(matrix(INNER + 32, WIDTH))}}, "gate must have size"),
        ({"ffn": EXPERTS | {"top_k": 0}}, "top_k"),
        ({"ffn": EXPERTS | {"top_k": 4}}, "top_k"),
        ({"ffn": EXPERTS | {"experts": ()}}, "1 to 4096"),
        ({"ffn": EXPERTS | {"experts": 33 * (NETWORK,)}}, "router must have size"),
        ({"ffn": EXPERTS | {"experts": (NETWORK, NETWORK, None)}}, "dict"),
        (
            {"ffn": EXPERTS | {"experts": (NETWORK, NETWORK, NETWORK | {"up": NETWORK["gate"]})}},
            "alike",
        ),
        ({"ffn": EXPERTS | {"selection_bias": ones(2)}}, "selection_bias"),
        ({"ffn": EXPERTS | {"expert_scales": ones(2)}}, "expert_scales"),
        ({"ffn": BOTH | {"router_before": None}}, "router_before must be an RMS norm"),
        ({"head": head(matrix(0, WIDTH))}, "panels"),
        ({"head": head(quantised(VOCAB, WIDTH, "Q6_K"))}, "whole blocks"),
        ({"head": head(("IQ2_S", *quantised(VOCAB, WIDTH)[1:]))}, "no dtype 'IQ2_S'"),
        ({"head": head(("Q5_0", *quantised(VOCAB, WIDTH, "Q4_0")[1:]))}, "head must have size 352"),
        ({"hidden_size": 256, "head": SHORT_GRID}, "grid must have size 768"),
        ({"head": head((*matrix(VOCAB, WIDTH, "int16")[:2], ones(VOCAB), None))}, "no int16"),
        ({"head": head(matrix(VOCAB, WIDTH)[1])}, "tuple"),
        ({"head": head(matrix(VOCAB, WIDTH)) | {"norm": None}}, "norm"),
    ],
)
def test_a_wrong_model_is_refused(changes, cause):
    with pytest.raises(ValueError, match=cause):
        transformer(**changes)


@pytest.mark.parametrize("column", range(5))
@pytest.mark.parametrize("value", [-1, np.nan])
def test_a_wrong_sampling_setting_is_refused(column, value):
    settings = np.float32([[1, 0, 1, 0, 0.5]])
    settings[0, column] = value
    with pytest.raises(ValueError, match="sampling setting"):
        transformer().sample(ints(0), np.zeros((1, VOCAB), np.float32), settings)


def test_a_model_that_shares_threads_keeps_them_alive_and_must_count_them_rightly():
    assert transformer(threads_of=transformer()).run(*step()) == 2
    with pytest.raises(ValueError, match="threads must be from 2 to 2"):
        transformer(threads_of=transformer(), threads=1)


def test_outputs_of_the_wrong_size_are_refused():
    with pytest.raises(ValueError, match="num_tokens"):
        transformer().logits(np.empty((48, VOCAB), np.float32), step()[0], VOCAB + 1)
    with pytest.raises(ValueError, match="out must have size 48"):
        transformer().logits(np.empty((47, VOCAB), np.float32), step()[0])
    with pytest.raises(ValueError, match="tokens must have size 2"):
        transformer().sample(
            ints(0), np.zeros((2, VOCAB), np.float32), np.zeros((2, 5), np.float32)
        )
