"""Feed-forward blocks with experts, against their definitions in NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from headway.backends.cpu.memory import allocate_cache
from headway.backends.cpu.packing import BF16_AS_INT16
from headway.checkpoints.quantised import floats
from headway.models.blocks.attention import Attention
from headway.models.blocks.basic import RMSNorm
from headway.models.blocks.feed_forward import ClampedSwiGLU, Dense, DenseAndExperts, Experts
from headway.models.spec import LayerSpec
from tests.backends.cpu.layers import open_layers, rms_normed, sigmoid
from tests.backends.cpu.passes import batch
from tests.backends.cpu.test_quantised import random_matrix

NORM, ROWS = RMSNorm(1e-3), 70
CLAMPED = Dense(40, ClampedSwiGLU(alpha=1.702, limit=1.5), bias=True)
PLAIN = Experts(count=5, top_k=2, expert=Dense(24, "silu"))
BLOCKS = {
    "plain": PLAIN,
    "every expert": replace(PLAIN, top_k=5, expert=Dense(24, "gelu_tanh", gated=False)),
    "many": replace(PLAIN, count=512, top_k=16, normalise=False, scale=4.0),
    "clamped dense": CLAMPED,
    "clamped": replace(PLAIN, expert=CLAMPED, router_bias=True),
    "gated shared": replace(PLAIN, shared=Dense(56, "silu"), shared_gate=True),
    "sigmoid": replace(
        PLAIN, scoring="sigmoid", selection_bias=True, sum_eps=0.25, scale=1.8, shared=CLAMPED
    ),
    "beside dense": DenseAndExperts(
        dense=Dense(56, "gelu_tanh"), experts=replace(PLAIN, expert_scales=True), norm=NORM
    ),
}


class Layer:
    """One layer with random weights, whose mixer adds nothing.

    `types` has the type of the gate, the up and the down matrices.
    """

    def __init__(self, block, width=72, types=("float32",) * 3, after=None):
        mixer = Attention(heads=1, kv_heads=1, head_dim=16, scale=1.0, rope=None)
        self.spec = LayerSpec(mixer, block, before=NORM, after=after, residual_scale=0.5)
        self.width, self.rng = width, np.random.default_rng(0)
        self.types = dict(zip(("gate", "up", "down"), types, strict=True))
        self.tensors = {name: self.random(name, *s) for name, s in self.spec.tensors(width).items()}
        self.tensors["mixer.o.weight"][:] = 0
        self.x = np.float32(self.rng.normal(size=(ROWS, width)))

    def random(self, name, *shape):
        if len(shape) == 3:
            return [self.random(name, *shape[1:]) for _ in range(shape[0])]
        if len(shape) == 1 or name.endswith("bias"):
            return np.float32(self.rng.normal(0, 0.3 if name.endswith("bias") else 1, shape))
        kind = self.types.get(name.split(".")[-2], "float32")
        if "float" in kind:
            return self.rng.normal(0, shape[1] ** -0.5, shape).astype(kind)
        order = self.rng.permutation(shape[0])
        return random_matrix(kind, *shape)[order]

    def load(self, variant, threads=2, dtype=None):
        """Returns a function from the residual stream to what the layer adds to it."""
        caches = [allocate_cache(self.spec.mixer, ROWS)]
        options = {"variant": variant, "threads": threads, "dtype": dtype, "rows": ROWS}
        model = open_layers((self.spec,), [self.tensors], caches, width=self.width, **options)

        def run(x):
            hidden = np.pad(x, [(0, 0), (0, model.width - self.width)])
            work = batch(*[([0], 0, [page]) for page in range(len(x))])
            assert model.run(hidden, work, None, range(1), None) == 1
            return hidden[:, : self.width] - x

        return run

    def expected(self):
        block, x = self.spec.ffn, self.norm("before", self.x)
        if isinstance(block, Dense):
            y = self.dense(block, "", x)
        elif isinstance(block, Experts):
            y = self.experts(block, x, x)
        else:
            routed = self.norm("router_before", self.x) / self.width**0.5
            y = self.experts(block.experts, self.norm("experts_before", self.x), routed)
            y = self.norm("experts_after", y)
            y += self.norm("dense_after", self.dense(block.dense, "", x))
        return 0.5 * (self.norm("after", y) if self.spec.after else y)

    def norm(self, name, x):
        return rms_normed(x, NORM.eps) * self.tensors[f"ffn.{name}.weight"]

    def linear(self, name, x, expert=None):
        weight, bias = (self.tensors.get(f"ffn.{name}.{key}") for key in ("weight", "bias"))
        y = x @ floats(weight if expert is None else weight[expert]).T
        return y if bias is None else y + (bias if expert is None else bias[expert])

    def dense(self, block, prefix, x, expert=None):
        up = self.linear(f"{prefix}up", x, expert)
        gate, up = (self.linear(f"{prefix}gate", x, expert), up) if block.gated else (up, 1)
        if block.activation == "silu":
            y = gate * sigmoid(gate) * up
        elif block.activation == "gelu_tanh":
            y = gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2 * up
        else:
            alpha, limit = block.activation.alpha, block.activation.limit
            gate = gate.clip(max=limit)
            y = gate * sigmoid(alpha * gate) * (up.clip(-limit, limit) + 1)
        return self.linear(f"{prefix}down", y, expert)

    def experts(self, block, x, routed):
        logits = self.linear("router", routed)
        softmax = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        scores = softmax if block.scoring == "softmax" else sigmoid(logits)
        keys = scores + self.tensors.get("ffn.selection_bias", 0)
        ranks = np.argsort(-keys, kind="stable").argsort()
        weights = scores * (ranks < block.top_k)
        if block.normalise:
            weights /= weights.sum(-1, keepdims=True) + block.sum_eps
        weights *= block.scale * self.tensors.get("ffn.expert_scales", 1)
        y = sum(
            weights[:, [expert]] * self.dense(block.expert, "experts.", x, expert)
            for expert in range(block.count)
        )
        if block.shared:
            gate = sigmoid(self.linear("shared_gate", x)) if block.shared_gate else 1
            y += gate * self.dense(block.shared, "shared.", x)
        return y


def assert_same_bits_in_any_batch(layer, variant, dtype=None):
    together = layer.load(variant, 3, dtype)(layer.x)
    run = layer.load(variant, 1, dtype)
    apart = [run(part) for part in np.split(layer.x[::-1], [1, 2, 5, 38])]
    np.testing.assert_array_equal(np.concatenate(apart)[::-1], together)
    return together


@pytest.mark.parametrize("after", [None, NORM], ids=["added", "normed"])
@pytest.mark.parametrize("block", BLOCKS)
def test_each_option_follows_its_definition(variant, block, after):
    layer = Layer(BLOCKS[block], after=after)
    np.testing.assert_allclose(layer.load(variant)(layer.x), layer.expected(), atol=5e-5)


@pytest.mark.parametrize(
    ("width", "size", "types", "dtype"),
    [
        (256, 256, ("Q4_K", "Q4_K", "Q6_K"), None),
        (256, 704, ("Q4_K", "Q5_K", "Q8_0"), None),
        (2880, 32, ("Q8_0", "Q5_0", "Q4_0"), None),
        (96, 40, ("Q4_1", "bfloat16", "float16"), None),
        (72, 40, ("bfloat16",) * 3, None),
        (96, 64, ("bfloat16",) * 3, "int8"),
        (288, 40, ("bfloat16",) * 3, BF16_AS_INT16),
    ],
)
def test_any_mix_of_types_is_close_and_batch_invariant(variant, width, size, types, dtype):
    network = Dense(size, "silu")
    block = Experts(count=4, top_k=3, expert=network, shared=network, shared_gate=True)
    layer = Layer(block, width, types)
    expected = layer.expected()
    errors = assert_same_bits_in_any_batch(layer, variant, dtype) - expected
    # Each row on its own, since one that was routed from rounded inputs would be far off.
    assert (np.linalg.norm(errors, axis=1) < 0.04 * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.parametrize("factor", [2.0**14, 2.0**-14], ids=["huge input", "huge weights"])
def test_a_channel_of_another_size_costs_bfloat16_weights_no_accuracy(variant, factor):
    """Each change leaves the layer's function as it was. Only one of the experts has the second."""
    network = Dense(64, "silu")
    layer = Layer(Experts(count=4, top_k=3, expert=network, shared=network), 96, ("bfloat16",) * 3)
    expected, tensors = layer.expected(), layer.tensors
    tensors["ffn.shared.up.weight"][5] *= factor
    tensors["ffn.shared.down.weight"][:, 5] /= factor
    tensors["ffn.experts.up.weight"][2][5] *= factor
    tensors["ffn.experts.down.weight"][2][:, 5] /= factor
    errors = assert_same_bits_in_any_batch(layer, variant, BF16_AS_INT16) - expected
    assert np.linalg.norm(errors) < 0.005 * np.linalg.norm(expected)


@pytest.mark.parametrize(("stored", "apart"), [("float32", 1e-3), ("bfloat16", 1e-2)])
def test_scores_that_rounding_would_swap_keep_their_order(variant, stored, apart):
    layer = Layer(replace(PLAIN, top_k=1, expert=Dense(32, "silu")), 96)
    router = layer.tensors["ffn.router.weight"]
    layer.tensors["ffn.router.weight"] = (router[0] + router * apart).astype(stored)
    errors = layer.load(variant, dtype="int8")(layer.x) - layer.expected()
    assert np.abs(errors).max() < 0.05


def test_of_equal_scores_the_first_wins_and_other_experts_are_not_read(variant):
    layer = Layer(PLAIN)
    layer.tensors["ffn.router.weight"][:] = 0
    expected = layer.expected()
    for matrix in layer.tensors["ffn.experts.down.weight"][PLAIN.top_k :]:
        matrix[:] = np.nan
    np.testing.assert_allclose(layer.load(variant)(layer.x), expected, atol=5e-5)


@pytest.mark.parametrize("block", ["plain", "clamped", "sigmoid"])
def test_a_row_that_is_not_finite_spoils_no_other(variant, block):
    layer = Layer(BLOCKS[block])
    run = layer.load(variant)
    clean = run(layer.x)
    layer.x[3, 0] = np.nan
    spoiled = run(layer.x)
    assert np.isnan(spoiled[3]).all()
    np.testing.assert_array_equal(np.delete(spoiled, 3, 0), np.delete(clean, 3, 0))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_a_score_that_is_not_a_number_is_not_passed_over(variant, scoring):
    layer = Layer(replace(PLAIN, scoring=scoring))
    layer.tensors["ffn.router.weight"][-1] = np.nan
    assert np.isnan(layer.load(variant)(layer.x)).all()
