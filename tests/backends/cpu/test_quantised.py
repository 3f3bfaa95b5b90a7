"""Quantised weights, against the same weights as floats and against themselves in other batches."""

from dataclasses import replace
from itertools import cycle

import gguf
import ml_dtypes
import numpy as np
import pytest

from headway.backends.cpu.packing import Packer
from headway.checkpoints import Checkpoint
from headway.checkpoints.quantised import ENCODINGS, floats, to_int8
from tests.backends.cpu.passes import finish_with_logits, open_backend
from tests.backends.cpu.test_forward import ESSAY, PAGES, TOKENS, begin, logits, reference
from tests.reference import mean_kl
from tests.tiny import FAMILIES, write_checkpoint
from tests.tiny_blocks import random_blocks

VOCAB = 419
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 1}


def random_matrix(form, outputs, inputs):
    rng = np.random.default_rng(outputs + inputs)
    if form not in ENCODINGS:
        return rng.normal(0, inputs**-0.5, (outputs, inputs)).astype(form)
    return random_blocks(form, rng, outputs, inputs, inputs**-0.5)


class RandomWeights:
    """Gives a checkpoint's matrices random values, in each of `forms` in turn, through `then`."""

    def __init__(self, stored, forms, then):
        self.stored, self.forms, self.then = stored, cycle(forms), then

    def __getattr__(self, name):
        return getattr(self.stored, name)

    def matrix(self, *shape):
        return self.then(random_matrix(next(self.forms), *shape))

    def embedding(self):
        return {"tokens.weight": self.head()}

    def head(self):
        return self.matrix(VOCAB, 256)

    def layer(self, index):
        tensors = self.stored.layer(index)
        return {name: self.matrix(*x.shape) if x.ndim == 2 else x for name, x in tensors.items()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), vocab_size=VOCAB, **SHAPE)
    checkpoint = Checkpoint.open(folder)
    return lambda forms, then=lambda matrix: matrix: replace(
        checkpoint, weights=RandomWeights(checkpoint.weights, forms, then)
    )


MIXES = {
    "blocks": [name for name, encoding in ENCODINGS.items() if encoding.weights == 32],
    "super-blocks": [name for name, encoding in ENCODINGS.items() if encoding.weights == 256],
    "floats too": [ml_dtypes.bfloat16, "Q4_K", "Q6_K", np.float16, "Q5_0"],
}


@pytest.mark.parametrize("forms", MIXES.values(), ids=MIXES)
def test_any_mix_agrees_with_its_floats_and_with_itself_in_any_batch(model, forms, variant):
    def of(backend, *parts):
        return logits(backend, *parts, vocab_size=VOCAB)

    exact = of(open_backend(model(forms, floats), variant), (TOKENS, 0, PAGES))
    alone = of(open_backend(model(forms), variant, threads=1), (TOKENS, 0, PAGES))
    assert np.linalg.norm(alone - exact) < 0.02 * np.linalg.norm(exact)

    backend, start = open_backend(model(forms), variant, threads=3), 0
    for rows, neighbours in [(1, 1), (2, 1), (31, 2), (1, 32), (70, 5)]:
        other, chunk = (TOKENS[::-1][:neighbours], 0, [40, 41]), TOKENS[start : start + rows]
        together = of(backend, other, (chunk, start, PAGES))[neighbours:]
        np.testing.assert_array_equal(together, alone[start : start + rows])
        start += rows


def test_each_loop_for_q4_k_gives_the_same_bits_over_several_super_blocks(model, variant):
    tokens, backend = np.resize(TOKENS, 160), open_backend(model(["Q4_K"]), variant)
    whole, start = logits(backend, (tokens, 0, range(10)), vocab_size=VOCAB), 0
    for rows in 1, 4, 5, 24, 25, 29, 72:
        part = logits(backend, (tokens[start : start + rows], start, range(10)), vocab_size=VOCAB)
        np.testing.assert_array_equal(part, whole[start : start + rows])
        start += rows


def multiplier(model, variant, matrix):
    """Multiplies rows whose root mean square is 1 by `matrix`, as the model's head."""
    checkpoint = model(["Q8_0"])
    checkpoint.weights.head = lambda: matrix
    checkpoint.weights.final_norm = lambda: {"weight": np.ones(256, np.float32)}
    kernels = begin(open_backend(checkpoint, variant), ([0], 0, [0])).model.kernels

    def multiply(rows):
        kernels.logits(out := np.empty((len(rows), 448), np.float32), np.float32(rows))
        return out[:, :VOCAB]

    return multiply


@pytest.mark.parametrize("form", ENCODINGS)
def test_every_type_multiplies_exactly_and_alike_in_any_batch(model, form, variant):
    """Unit vectors, and rows of ones and minus ones, lose nothing to rounding."""
    matrix = random_matrix(form, VOCAB, 256)
    weights = gguf.dequantize(matrix.data, gguf.GGMLQuantizationType[form]).T
    multiply, signs = multiplier(model, variant, matrix), np.sign(weights.T[:71] + 1e-9)
    np.testing.assert_allclose(multiply(16 * np.eye(256)) / 16, weights, rtol=1e-5, atol=1e-7)
    together = multiply(signs)
    np.testing.assert_allclose(together, signs @ weights, rtol=1e-5, atol=1e-5)
    apart = [multiply(rows) for rows in np.split(signs, [1, 3, 6, 10, 15])]
    np.testing.assert_array_equal(np.vstack(apart), together)


@pytest.mark.parametrize("form", ENCODINGS)
def test_the_largest_values_do_not_saturate(model, form, variant):
    every_byte = np.arange(VOCAB) % 256
    matrix = random_blocks(form, np.random.default_rng(0), VOCAB, 256, 0.02, every_byte)
    sums = matrix.floats().sum(axis=1)
    multiply = multiplier(model, variant, matrix)
    for pairs in 1, 3, 13:  # each takes another loop in some build
        out = multiply([[1] * 256, [-1] * 256] * pairs)
        np.testing.assert_allclose(out, [sums, -sums] * pairs, atol=1e-3)


def test_the_scales_of_mxfp4_reach_the_denormals(model, variant):
    matrix = random_matrix("MXFP4", VOCAB, 256)
    matrix.data[:, ::17] = np.arange(VOCAB)[:, None] % 240
    out = multiplier(model, variant, matrix)(16 * np.eye(256))
    np.testing.assert_allclose(out / 16, matrix.floats().T, rtol=1e-5)


@pytest.mark.parametrize("form", ENCODINGS)
def test_packing_keeps_every_value_and_the_size(form):
    matrix = random_matrix(form, 1103, 1024)
    packed, ids = Packer().matrix(1024, matrix), np.arange(1103, dtype=np.int32)[::-1]
    np.testing.assert_array_equal(packed.rows(ids), matrix.floats()[ids])
    assert packed.data.nbytes == 1120 * matrix.data.shape[1]


def test_a_block_that_is_zero_or_not_finite_stays_so():
    matrix = np.zeros((3, 32), np.float32)
    matrix[1:, 0] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        rounded = to_int8(matrix).floats()
    assert not rounded[0].any()
    assert not np.isfinite(rounded[1:]).any()


def test_a_row_that_is_not_finite_shows(model, variant):
    broken = begin(open_backend(model(["Q8_0"]), variant), (TOKENS[:2], 0, [0]))
    broken.activations()[1, 5] = np.nan
    assert np.isnan(finish_with_logits(broken, VOCAB)[1]).all()


def kl_in_int8(model, variant, tokens):
    expected = reference(model, tuple(tokens))
    backend = open_backend(Checkpoint.open(model).as_int8(), variant)
    part = (tokens, 0, range(-(-len(tokens) // 16)))
    return mean_kl(expected, logits(backend, part, vocab_size=expected.shape[1]))


@pytest.mark.real_model
def test_a_real_model_in_int8_agrees_with_transformers(real_model, variant):
    tokens = Checkpoint.open(real_model).tokenizer.encode(ESSAY * 2, add_special_tokens=True)
    assert kl_in_int8(real_model, variant, tokens) < 0.01


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_in_int8_agrees_with_transformers(tmp_path, family):
    model = write_checkpoint(tmp_path, family, intermediate_size=150)  # so `down` stays as it is
    assert kl_in_int8(model, None, TOKENS) < 0.01
