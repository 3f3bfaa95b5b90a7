"""The layers, against transformers and against themselves in other batches."""

import os
from functools import cache

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from headway.backends.cpu import backend as cpu_backend
from headway.backends.cpu.memory import allocate_cache
from headway.backends.interface import Pause, Scoring
from headway.checkpoints import Checkpoint
from tests.backends.cpu.passes import batch, finish_with_logits, open_backend
from tests.reference import mean_kl, reference_logprobs
from tests.tiny import FAMILIES, write_checkpoint

VOCAB = 416
TOKENS = np.random.default_rng(0).integers(0, VOCAB, 150).tolist()
PAGES = [7, 2, 30, 4, 11, 0, 9, 21, 5, 13]

ESSAY = """Tides are the rise and fall of the sea, caused by the gravity of the Moon and the Sun.
Most coasts see two high tides a day, about 12 hours and 25 minutes apart. The range differs from
place to place: a few centimetres in the Baltic, and 16 metres in the Bay of Fundy.

def next_high_tide(last: float) -> float:
    return last + 12.42 * 3600

Q: Why are spring tides stronger? A: The Sun and the Moon then pull along one line. """


def begin(backend, *parts):
    return backend.begin(batch(*parts, scorings=[Scoring([0], 0)] * len(parts)))


def logits(backend, *parts, vocab_size=VOCAB):
    return finish_with_logits(begin(backend, *parts), vocab_size)


def kl_from_transformers(model, variant, tokens=TOKENS):
    expected = reference(model, tuple(tokens))
    part = (tokens, 0, range(-(-len(tokens) // 16)))
    actual = logits(open_backend(model, variant), part, vocab_size=expected.shape[1])
    return mean_kl(expected, actual)


reference = cache(reference_logprobs)


def allowed_kl(variant):
    """Only the BF16 build rounds activations to 8 digits. The rest keep about 11, or more."""
    return 0.002 if "BF16" in variant else 0.00005


@pytest.mark.real_model
def test_a_real_model_agrees_with_transformers(real_model, variant):
    tokens = Checkpoint.open(real_model).tokenizer.encode(ESSAY * 2, add_special_tokens=True)
    assert kl_from_transformers(real_model, variant, tokens) < allowed_kl(variant)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_agrees_with_transformers(tmp_path, family, variant):
    assert kl_from_transformers(write_checkpoint(tmp_path, family), variant) < allowed_kl(variant)


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SHAPES = {
    "float16": {"dtype": "float16", "tie_word_embeddings": True},
    "float32": {"dtype": "float32", "tie_word_embeddings": True},
    "sharded and scaled": {"shards": 3, "rope_scaling": LLAMA3_ROPE},
    "nothing aligned": {
        "hidden_size": 70,
        "intermediate_size": 102,
        "vocab_size": 419,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "head_dim": 48,
    },
    "no grouping": {"num_attention_heads": 2, "head_dim": 256},
    "several row blocks": {"intermediate_size": 2048, "num_hidden_layers": 2},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_agrees_with_transformers(tmp_path, shape, variant):
    model = write_checkpoint(tmp_path, **SHAPES[shape])
    assert kl_from_transformers(model, variant) < allowed_kl(variant)


@pytest.mark.parametrize(
    "checkpoint",
    [
        {},
        {"family": "gemma3_text"},
        SHAPES["nothing aligned"] | {"dtype": "float16", "vocab_size": VOCAB},
    ],
    ids=["llama", "windows", "unaligned"],
)
def test_logits_are_bit_identical_in_any_batch_chunking_and_pool(tmp_path, variant, checkpoint):
    model = write_checkpoint(tmp_path, **checkpoint)
    alone = logits(open_backend(model, variant, threads=1), (TOKENS, 0, range(10)))
    backend = open_backend(model, variant, threads=3)

    @settings(max_examples=15, suppress_health_check=[HealthCheck.nested_given, "too_slow"])
    @given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 20)), min_size=5, max_size=12))
    def check(steps):
        start = 0
        for rows, neighbours in steps:
            chunk = TOKENS[start : start + rows]
            if chunk:
                other = (TOKENS[::-1][:neighbours], 0, [40, 41])
                together = logits(backend, other, (chunk, start, PAGES))[neighbours:]
                np.testing.assert_array_equal(together, alone[start : start + rows])
            start += rows

    check()


def test_a_paused_pass_survives_other_steps_and_the_loss_of_a_sequence(tiny_model, variant):
    backend = open_backend(tiny_model, variant)
    alone = logits(backend, (TOKENS, 0, range(50, 60)))

    paused = begin(backend, (TOKENS[:9], 0, [40]), (TOKENS, 0, PAGES))
    paused.layers = range(2)
    paused.advance(None)
    paused.layers = range(2, 4)
    assert not paused.advance(Pause(np.array([0], np.int32), below=1))
    assert paused.layers == range(2, 4)

    paused.keep([1])
    logits(backend, (TOKENS[::-1][:30], 0, [40, 41]))
    np.testing.assert_array_equal(finish_with_logits(paused, VOCAB), alone)


def test_what_a_broken_sequence_left_in_a_page_reaches_nobody(tiny_model, variant):
    backend = open_backend(tiny_model, variant)
    clean = logits(backend, (TOKENS[:19], 0, [0, 1]))
    broken = begin(backend, (TOKENS[:32], 0, [0, 1]))
    broken.activations()[:] = np.nan
    assert np.isnan(finish_with_logits(broken, VOCAB)).all()
    np.testing.assert_array_equal(logits(backend, (TOKENS[:19], 0, [0, 1])), clean)


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_a_window_that_frees_and_reuses_its_pages_gives_the_same_bits(
    tmp_path, family, variant, monkeypatch
):
    model, tokens = write_checkpoint(tmp_path, family), TOKENS * 3
    expected = logits(open_backend(model, variant), (tokens, 0, range(29)))

    def poisoned_cache(attention, pages, dtype):
        cache = allocate_cache(attention, pages, dtype)
        cache[:, :6] = -1  # as a scale, NaN
        return cache

    monkeypatch.setattr(cpu_backend, "allocate_cache", poisoned_cache)
    backend, start = open_backend(model, variant), 0
    for rows in [40, 1, 1, 7, 16, 33, 1, 1] * 4:
        work = batch((tokens[start : start + rows], start, range(29)), scorings=[Scoring([0], 0)])
        # Five pages go round. Freed entries point at page 0, which holds NaN.
        work.window_pages = work.pages % 5 + 1
        work.window_pages[:, : max(start - 23, 0) // 16] = 0
        actual = finish_with_logits(backend.begin(work), VOCAB)
        np.testing.assert_array_equal(actual, expected[start : start + rows])
        start += rows


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_computes_without_the_pools_threads(tiny_model):
    backend = open_backend(tiny_model, threads=2)
    expected = logits(backend, (TOKENS, 0, PAGES))
    if not (child := os.fork()):
        same = np.array_equal(logits(backend, (TOKENS, 0, PAGES)), expected)
        del backend
        os._exit(0 if same else 1)
    assert os.waitpid(child, 0)[1] == 0
