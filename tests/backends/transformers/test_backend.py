"""Passes, pauses and states, a batch at a time."""

import gc
import weakref

import numpy as np
import pytest
import torch

from headway.backends.interface import BackendOptions, ForwardBatch, Pause, SampleRequest
from headway.backends.sampling import Sampling
from headway.backends.transformers import TransformersBackend
from headway.backends.transformers.backend import TransformersSampler, fit_weights
from headway.backends.transformers.cache import SequenceInput
from headway.backends.transformers.runner import PADDING_ALLOWANCE, ModelRunner
from headway.checkpoints.transformers import TransformersCheckpoint
from tests.backends.torch.driver import random_tokens
from tests.reference import reference_logprobs
from tests.tiny import NUM_TOKENS

OPTIONS = BackendOptions(64, max_num_seqs=4, kv_cache_memory=None, num_tokens=NUM_TOKENS)
SEQUENCES = [random_tokens(length, seed=length) for length in (4, 9, 14)]


def open_backend(folder):
    checkpoint = TransformersCheckpoint.open(folder, trust_remote_code=False)
    return TransformersBackend(checkpoint, OPTIONS, "cpu")


def batch(rows):
    """That slice of each sequence, whose one page has its index."""
    chunks = [range(len(sequence))[rows] for sequence in SEQUENCES]
    return ForwardBatch(
        tokens=np.array([token for sequence in SEQUENCES for token in sequence[rows]], np.int32),
        starts=np.array([chunk.start for chunk in chunks], np.int32),
        counts=np.array([len(chunk) for chunk in chunks], np.int32),
        pages=np.arange(len(chunks), dtype=np.int32)[:, None],
        samples=[
            [SampleRequest(Sampling(0, temperature=0), range(c.stop), c.stop, 0)] for c in chunks
        ],
        scorings=[None] * len(chunks),
    )


def run(backend, rows):
    begun = backend.begin(batch(rows))
    assert begun.advance(None)
    return begun.results()


def assert_right(folder, results, sequences):
    expected = [reference_logprobs(folder, each)[-1, :NUM_TOKENS].max() for each in sequences]
    assert [result.logprobs[0].logprob for result in results] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("model_type", "passes"), [("qwen3_next", [3]), ("minimax", [1, 1, 1])])
def test_a_step_that_was_interrupted_or_never_ended_can_be_run_again(
    tiny_architecture, model_type, passes
):
    backend = open_backend(folder := tiny_architecture(model_type))
    run(backend, slice(-1))
    pause, sizes = Pause(np.ones(1, np.int32), below=1), []

    def after_first_layer(layer, inputs, output):
        sizes.append(len(inputs[0]))
        if len(sizes) == len(passes):
            pause.word[0] = 0

    hook = backend._model._module.model.layers[0].register_forward_hook(after_first_layer)
    assert not backend.begin(batch(slice(-1, None))).advance(pause)
    assert sizes == passes

    pause.word[0], sizes = 1, []
    resumed = backend.begin(batch(slice(-1, None)))
    assert not resumed.advance(pause)
    hook.remove()
    resumed.keep([0, 2])
    assert resumed.advance(None)
    assert_right(folder, resumed.results(), SEQUENCES[::2])


def test_a_state_is_dropped_when_any_of_its_pages_is_taken():
    class FakeCache:
        has_states = True

        def allocate(self, num_pages, page_size):
            pass

        def forward(self, inputs):
            return None, [torch.zeros(1)]

    def fill(*pages):
        seq = SequenceInput(np.zeros(2 * len(pages), np.int32), 0, np.array(pages), num_logits=0)
        runner.run([seq])
        runner.commit([seq])
        return weakref.ref(seq.state)

    runner = ModelRunner(FakeCache(), can_batch=False, can_chunk=True)
    runner.allocate(num_pages=5, page_size=2)
    states = [fill(0, 1, 2), fill(3, 4), fill(0), fill(1), fill(4)]
    gc.collect()
    assert [state() is not None for state in states] == [False, False, True, True, True]


def test_one_long_sequence_does_not_pad_all_the_short_ones():
    ends = [2 * PADDING_ALLOWANCE, *[10] * 20]
    inputs = [
        SequenceInput(np.zeros(1, np.int32), end - 1, np.zeros(1), num_logits=1) for end in ends
    ]
    groups = ModelRunner(None, can_batch=True, can_chunk=True).groups(inputs)
    assert [len(group) for group in groups] == [2, 19]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_output_that_is_not_finite_is_reported(value):
    logits = torch.zeros(1, NUM_TOKENS).index_fill(1, torch.tensor(5), value)
    sampler = TransformersSampler(OPTIONS, NUM_TOKENS, torch.device("cpu"))
    assert not sampler.read(logits, [SampleRequest(Sampling(0), [1], 1, None)], None).finite


def test_a_cpu_keeps_16_bits_only_when_memory_is_short():
    class Stored:
        num_parameters, dtype = 10**9, torch.bfloat16

    cpu = torch.device("cpu")
    dtypes = [fit_weights(Stored, cpu, free)[0] for free in (9 * 10**9, 7 * 10**9)]
    assert dtypes == [torch.float32, torch.bfloat16]
