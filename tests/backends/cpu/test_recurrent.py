"""The recurrent mixers, against their definitions in NumPy and against themselves in any batch."""

import platform
from dataclasses import replace

import numpy as np
import pytest

from headway.backends.cpu.memory import allocate_cache
from headway.models.blocks.basic import RMSNorm
from headway.models.blocks.feed_forward import Dense
from headway.models.blocks.recurrent import DeltaRule, ShortConv
from headway.models.spec import LayerSpec
from tests.backends.cpu.layers import open_layers, random_tensors, rms_normed, sigmoid
from tests.backends.cpu.passes import batch

WIDTH, ROWS, SLOTS = 64, 100, 8
INPUT = np.float32(np.random.default_rng(0).normal(size=(ROWS, WIDTH)))
DELTA = DeltaRule(key_heads=2, value_heads=6, key_dim=32, value_dim=48, taps=4, norm=RMSNorm(1e-4))
MIXERS = {
    "grouped heads": DELTA,
    "tiled heads": replace(DELTA, tiled_heads=True, taps=2, gate_activation="sigmoid"),
    "heads cut in parts": replace(DELTA, key_heads=1, value_heads=2, key_dim=128, value_dim=128),
    "convolution": ShortConv(channels=176, taps=3),
}


@pytest.fixture(params=MIXERS)
def mixer(request):
    return MIXERS[request.param]


def mixer_tensors(mixer):
    tensors = random_tensors(mixer, WIDTH)
    if "decay_rate" in tensors:  # from heads that remember every row to heads that forget at once
        tensors["decay_rate"] = -np.geomspace(0.01, 3, mixer.value_heads, dtype=np.float32)
    return tensors


class OneMixer:
    """A stage that adds one mixer's result to its input. Its slots start full of NaN."""

    def __init__(self, mixer, variant, threads=1, tensors=None, dtype=None, state=None):
        layer = LayerSpec(mixer, Dense(16, "silu"))
        named = {name: np.zeros(shape, np.float32) for name, shape in layer.tensors(WIDTH).items()}
        named |= {f"mixer.{name}": t for name, t in (tensors or mixer_tensors(mixer)).items()}
        self.state = allocate_cache(mixer, SLOTS) if state is None else state
        self.state[:] = np.nan
        options = {"variant": variant, "threads": threads, "dtype": dtype, "rows": 2 * ROWS}
        self._model = open_layers((layer,), [named], [self.state], width=WIDTH, **options)

    def run(self, *parts, output_rows=None):
        """Each part is (rows, start, the slot to read, {row: the slot to write after it})."""
        work = batch(*((np.zeros(len(rows)), start, [0]) for rows, start, _, _ in parts))
        work.read_slots = np.int32([slot for _, _, slot, _ in parts])
        writes = [to.get(row, -1) for rows, _, _, to in parts for row in range(len(rows))]
        work.write_slots = np.int32(writes)
        hidden = np.concatenate([rows for rows, *_ in parts])
        self._model.run(hidden, work, output_rows, range(1), None)
        return hidden

    def run_whole(self, **options):
        return self.run((INPUT, 0, 0, {ROWS - 1: 0}), **options)


def convolve(x, weights):
    taps = weights.shape[1]
    earlier = np.pad(x, [(taps - 1, 0), (0, 0)])
    return sum(earlier[tap : tap + len(x)] * weights[:, tap] for tap in range(taps))


def short_conv(block, tensors, x):
    b, c, u = np.split(x @ tensors["bcu.weight"].T, 3, axis=1)
    return c * convolve(b * u, tensors["conv"])


def delta_rule(block, tensors, x):
    names = "qkv", "gate", "beta", "alpha"
    qkv, gate, beta, alpha = (x @ tensors[f"{name}.weight"].T for name in names)
    qkv, keys = convolve(qkv, tensors["conv"]), block.key_heads * block.key_dim
    q, k, v = np.split(qkv * sigmoid(qkv), [keys, 2 * keys], axis=1)
    heads, group = np.arange(block.value_heads), block.value_heads // block.key_heads
    key_head = heads % block.key_heads if block.tiled_heads else heads // group
    q, k = (u.reshape(len(x), -1, block.key_dim)[:, key_head] for u in (q, k))
    q, k = (u / np.sqrt(np.square(u).sum(-1, keepdims=True) + 1e-6) for u in (q, k))
    v = v.reshape(len(x), -1, block.value_dim)
    decay = np.exp(tensors["decay_rate"] * np.logaddexp(0, alpha + tensors["dt_bias"]))

    state, y = np.zeros((block.value_heads, block.key_dim, block.value_dim)), np.empty_like(v)
    for t in range(len(x)):
        state *= decay[t, :, None, None]
        error = v[t] - np.einsum("hk,hkv->hv", k[t], state)
        state += np.einsum("hk,h,hv->hkv", k[t], sigmoid(beta[t]), error)
        y[t] = np.einsum("hk,hkv->hv", q[t], state) / np.sqrt(block.key_dim)
    y = rms_normed(y, block.norm.eps) * tensors["norm.weight"]
    return y.reshape(gate.shape) * sigmoid(gate) * (gate if block.gate_activation == "silu" else 1)


def test_a_mixer_follows_its_definition(mixer, variant):
    tensors, define = mixer_tensors(mixer), {DeltaRule: delta_rule, ShortConv: short_conv}
    mixed = define[type(mixer)](mixer, tensors, np.float64(INPUT))
    expected = INPUT + mixed @ tensors["o.weight"].T
    np.testing.assert_allclose(OneMixer(mixer, variant).run_whole(), expected, atol=5e-5)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_any_chunks_beside_a_broken_sequence_give_the_same_bits(mixer, variant, dtype):
    whole, stage = (OneMixer(mixer, variant, threads, dtype=dtype) for threads in (1, 3))
    expected, start = whole.run_whole(), 0
    for step, count in enumerate([1, 1, 2, 33, 1, 32, 3, 1, 26]):
        read, write = step % 2, 1 - step % 2
        broken = np.full((step + 1, WIDTH), np.nan, np.float32), step, 2 + read, {step: 2 + write}
        own = INPUT[start : start + count], start, read, {count - 1: write}
        untouched = stage.state[[read, *range(4, SLOTS)]]
        actual = stage.run(broken, own)[-count:] if step % 3 else stage.run(own, broken)[:count]
        np.testing.assert_array_equal(actual, expected[start : start + count])
        np.testing.assert_array_equal(stage.state[[read, *range(4, SLOTS)]], untouched)
        start += count
    assert stage.state[write].tobytes() == whole.state[0].tobytes()


def test_a_sequence_resumes_from_the_snapshot_of_any_row(mixer, variant):
    stage, snapshots = OneMixer(mixer, variant, threads=2), {0: 1, 1: 2, 31: 3, 32: 4, 98: 5}
    expected = stage.run((INPUT, 0, 0, snapshots | {ROWS - 1: 0}))
    for row, slot in snapshots.items():
        rest = INPUT[row + 1 :]
        actual = stage.run((rest, row + 1, slot, {len(rest) - 1: 6}))
        np.testing.assert_array_equal(actual, expected[row + 1 :])
        np.testing.assert_array_equal(stage.state[6], stage.state[0])


@pytest.mark.parametrize("rows", [[], [0, 40, 41, 98]])
def test_rows_that_nobody_reads_still_advance_the_state(mixer, rows, variant):
    whole, stage = (OneMixer(mixer, variant, dtype="bfloat16") for _ in range(2))
    kept = stage.run_whole(output_rows=np.int32(rows))[: len(rows)]
    np.testing.assert_array_equal(kept, whole.run_whole()[rows])
    np.testing.assert_array_equal(stage.state[0], whole.state[0])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 is slow with denormals")
def test_a_state_that_only_decays_reaches_zero_and_no_denormal(variant):
    tensors = mixer_tensors(DELTA) | {"decay_rate": np.full(6, -0.6, np.float32)}
    tensors["dt_bias"][:] = 0
    stage = OneMixer(DELTA, variant, tensors=tensors)
    stage.run_whole()
    stage.state[0] *= 1e-20  # each row of zeros then leaves 0.66 of it, which rounds a denormal up
    stage.run((np.zeros((2 * ROWS - 1, WIDTH), np.float32), 1, 0, {2 * ROWS - 2: 1}))
    assert stage.state[0].any()
    assert not stage.state[1].any()
    assert np.float32(1e-38) / np.float32(4) > 0, "the caller's thread must keep its denormals"


@pytest.mark.parametrize(
    ("read", "writes"), [(SLOTS, {1: 0}), (-1, {1: 0}), (1, {0: SLOTS, 1: 0}), (1, {0: 0})]
)
def test_a_slot_outside_the_state_is_refused(read, writes):
    with pytest.raises(ValueError, match="a state slot is out of range"):
        OneMixer(DELTA, "portable").run((INPUT[:2], 5, read, writes))


@pytest.mark.parametrize(
    ("block", "state", "cause"),
    [
        (replace(DELTA, key_dim=24), None, "key_dim must be a multiple of 16"),
        (replace(DELTA, value_heads=5), None, "a multiple of key_heads"),
        (replace(DELTA, taps=17), None, "taps must be from 2 to 16"),
        (ShortConv(channels=40, taps=3), None, "channels must be a multiple of 16"),
        (DELTA, allocate_cache(replace(DELTA, taps=3), 2), "state must have size"),
        (DELTA, allocate_cache(DELTA, 2)[:0], "must have a slot"),
        (DELTA, allocate_cache(DELTA, 2).ravel()[None, 1 : 1 + DELTA.state.values], "cache line"),
    ],
)
def test_sizes_that_the_kernels_cannot_run_are_refused(block, state, cause):
    with pytest.raises(ValueError, match=cause):
        OneMixer(block, "portable", state=state)
