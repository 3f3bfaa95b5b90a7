"""Bfloat16 weights that were rounded to int16, on values that strain sums of 16 and of 32 bits."""

import zlib

import ml_dtypes
import numpy as np
import pytest

from headway.backends.cpu import _kernels
from headway.backends.cpu.packing import BF16_AS_INT16, Packer
from tests.backends.cpu.layers import rms_normed
from tests.backends.cpu.test_boundary import NETWORK, head, linear, matrix, rms, transformer

INPUTS = 544  # two whole slices, and a part of one


def hard_rows(count):
    """Random rows, then rows whose length is all in one value or evenly spread, of either sign.
    Winograd's product adds the first input to the third weight, and the third to the first."""
    rows = np.random.default_rng(count).normal(size=(count, INPUTS))
    hard = np.vstack([np.eye(INPUTS)[[0, 2]], np.ones(INPUTS), 0.7 * np.eye(INPUTS)[:3].sum(0)])
    rows[-64:] = np.tile(np.vstack([hard, -hard]).repeat(2, axis=0), (4, 1))
    return rows


def multiplier(variant, weights, threads=1, dtype=BF16_AS_INT16):
    """Multiplies rows by `weights`, as a model's head, after an RMS norm."""
    packed = Packer(variant).matrix(INPUTS, weights, dtype=dtype)
    if packed.dtype != "int16":
        pytest.skip("this build keeps bfloat16 weights")
    branch = NETWORK | {"kind": "dense", "before": None, "after": None, "after_sum": None}
    inward, outward = linear(matrix(48, INPUTS)), linear(matrix(INPUTS, 48))
    branch |= {"residual_scale": 1.0, "gate": inward, "up": inward, "down": outward}
    kernels = transformer(
        variant=variant,
        threads=threads,
        max_rows=300,
        hidden_size=INPUTS,
        layers=({"mixer": branch, "ffn": branch},),
        head=head(packed) | {"norm": rms(INPUTS)},
    )

    def multiply(rows):
        kernels.logits(out := np.empty((len(rows), len(weights)), np.float32), np.float32(rows))
        return out

    return multiply


def test_products_neither_overflow_nor_depend_on_the_batch_or_threads(variant):
    sizes = np.geomspace(1e-6, 1e6, 128)[:, None]
    weights = (hard_rows(128) * sizes).astype(ml_dtypes.bfloat16)
    multiply, rows = multiplier(variant, weights), hard_rows(300)
    together, x, w = multiply(rows), rms_normed(rows, 1e-5), np.float64(weights)
    lengths = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(w, axis=1))
    errors = np.abs(together - x @ w.T) / lengths
    assert errors.max() < 4e-4  # equal values all round the same way
    assert errors[:-64, :-64].max() < 6e-5  # inputs in bfloat16 would err five times as much
    apart = [multiply(part) for part in np.split(rows, np.cumsum([*range(1, 18), 67, 73]))]
    np.testing.assert_array_equal(np.vstack(apart), together)
    np.testing.assert_array_equal(multiplier(variant, weights, threads=48)(rows), together)


def test_a_huge_input_coarsens_only_its_own_slice(variant):
    random = np.random.default_rng(0)
    weights = random.normal(size=(64, INPUTS)).astype(ml_dtypes.bfloat16)
    weights[1, : _kernels.SLICE] = 0
    rows = random.normal(size=(8, INPUTS))
    rows[:, 0] = 1e4
    x, w = rms_normed(rows, 1e-5)[:, _kernels.SLICE :], np.float64(weights[1, _kernels.SLICE :])
    errors = np.abs(multiplier(variant, weights)(rows)[:, 1] - x @ w)
    assert np.all(errors < 2e-5 * np.linalg.norm(x, axis=1) * np.linalg.norm(w))


@pytest.mark.parametrize("variant", [x for x in _kernels.variants() if x.startswith("AVX2")])
def test_an_encoders_products_have_the_bits_of_the_vectors_that_users_stored(variant):
    weights, rows = np.split(np.random.RandomState(0).randint(-99, 99, (84, INPUTS)), [64])
    products = multiplier(variant, weights, dtype="int16")(rows)
    assert zlib.crc32(products.tobytes()) == 3487921296


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_its_own_outputs_only(variant, value):
    weights, rows = hard_rows(64).astype(ml_dtypes.bfloat16), hard_rows(64)[:8]
    weights[5, 300] = rows[3, 300] = value
    weights[6] = rows[4] = 0
    expected = np.ones((8, 64), bool)
    expected[3] = expected[:, 5] = False
    np.testing.assert_array_equal(np.isfinite(multiplier(variant, weights)(rows)), expected)


@pytest.mark.parametrize(
    ("run", "scales", "terms", "cause"),
    [(48, 64, 64, "whole groups"), (64, 32, 64, "scales"), (64, 64, 32, "terms")],
)
def test_arrays_of_the_wrong_size_are_refused(variant, run, scales, terms, cause):
    arrays = np.zeros((8, 2, run), "H"), np.zeros(scales, "f"), np.zeros(terms, "I")
    with pytest.raises(ValueError, match=cause):
        _kernels.round_to_int16(variant, *arrays)
