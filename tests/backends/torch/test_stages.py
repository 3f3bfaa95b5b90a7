"""Backends that each hold some of a model's layers."""

from copy import copy
from dataclasses import replace

import numpy as np
import pytest

from headway.backends.interface import BackendOptions, SampleRequest, Scoring
from headway.backends.sampling import Sampling
from headway.backends.torch import TorchBackend
from headway.backends.torch.backend import warmup_batches
from headway.checkpoints import Checkpoint
from tests.backends.torch.driver import Chunk, batch_of, open_backend, random_tokens, run
from tests.tiny import NUM_TOKENS, write_checkpoint

TOKENS = random_tokens(4)


def advanced(backend, batch):
    step = backend.begin(batch)
    assert step.advance(None)
    return step


def as_received(hidden):
    """Padded as by another kind of backend, and read-only as from another process."""
    hidden = np.pad(hidden, [(0, 0), (0, 8)])
    hidden.flags.writeable = False
    return hidden


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_chain_of_stages_gives_the_bits_of_the_whole(family, device, tmp_path):
    write_checkpoint(tmp_path, family, num_hidden_layers=3, tie_word_embeddings=True)
    request = SampleRequest(Sampling(0), TOKENS, len(TOKENS), logprobs=10**6)
    chunks = [
        Chunk(TOKENS, [1], end=3, scoring=Scoring(TOKENS[1:], logprobs=2)),
        Chunk(TOKENS, [1], start=3, samples=[request]),
    ]
    whole = open_backend(tmp_path, device)
    *earlier, last = (open_backend(tmp_path, device, range(i, i + 1)) for i in range(3))

    batches = [batch_of(chunk) for chunk in chunks]
    for stage in earlier:
        # Both steps run before either is read, as when a later stage is behind.
        outputs = [advanced(stage, batch).activations() for batch in batches]
        batches = [
            replace(batch, hidden=as_received(hidden))
            for batch, hidden in zip(batches, outputs, strict=True)
        ]
    actual = [advanced(last, batch).results() for batch in batches]

    assert all(result.finite for (result,) in actual)
    assert actual == [run(whole, chunk) for chunk in chunks]


def test_a_stage_warms_up_and_runs_only_the_sequences_it_keeps(device, tmp_path):
    write_checkpoint(tmp_path, num_hidden_layers=3, hidden_size=64)
    middle = open_backend(tmp_path, device, range(1, 2), max_model_len=2, max_num_seqs=2)
    for batch in warmup_batches(middle._buckets, 2, width=64):
        assert np.isfinite(advanced(middle, batch).activations()).all()

    hidden = np.random.default_rng(0).standard_normal((3, 64), np.float32)
    dropped, kept = Chunk(TOKENS, [1], end=1), Chunk(TOKENS, [2], end=2)
    step = middle.begin(replace(batch_of(dropped, kept), hidden=hidden))
    step.keep([1])
    assert step.advance(None)

    alone = advanced(middle, replace(batch_of(kept), hidden=hidden[1:]))
    assert np.array_equal(step.activations(), alone.activations())
    assert all(cache[:, 1].isnan().all() for cache in middle.caches)


def test_each_layer_has_its_own_sizes_and_blocks(device, tmp_path):
    """A whole model of one layer from each of two checkpoints, against those as two stages."""
    shared = {"dtype": "float32", "num_hidden_layers": 2}
    wider = {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 48}
    folders = [
        write_checkpoint(tmp_path / "0", "gemma3_text", sliding_window=2, **shared),
        write_checkpoint(tmp_path / "1", "qwen2", intermediate_size=288, **wider, **shared),
    ]
    first, last = (
        open_backend(folder, device, range(i, i + 1)) for i, folder in enumerate(folders)
    )
    start, end = (Checkpoint.open(folder, range(i, i + 1)) for i, folder in enumerate(folders))
    layers = start.spec.layers + end.spec.layers
    weights = copy(end.weights)
    weights.embedding = start.weights.embedding
    weights.layer = lambda index: (start, end)[index].weights.layer(0)
    spec = replace(end.spec, embedding=start.spec.embedding, layers=layers)
    mixed = replace(end, spec=spec, weights=weights)
    whole = TorchBackend(mixed, BackendOptions(16, 1, None, NUM_TOKENS), device)

    batch = batch_of(Chunk(TOKENS, [1], scoring=Scoring(TOKENS, logprobs=0)))
    hidden = advanced(first, batch).activations()
    (expected,) = advanced(last, replace(batch, hidden=hidden)).results()
    (actual,) = advanced(whole, batch).results()
    logprobs = [entry.logprob for entry in actual.scores]
    assert logprobs == pytest.approx([entry.logprob for entry in expected.scores], abs=1e-5)
