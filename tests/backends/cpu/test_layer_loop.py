"""What travels along the layers beside one residual stream: more streams, and per-layer vectors."""

import shutil
from dataclasses import replace
from functools import reduce
from operator import getitem

import numpy as np
import pytest

from headway.backends.cpu import _kernels, model
from headway.backends.interface import SampleRequest
from headway.backends.sampling import Sampling
from headway.checkpoints import Checkpoint
from headway.exceptions import CheckpointError
from headway.llm import LLM
from tests.backends.cpu.passes import batch, open_backend
from tests.backends.cpu.test_forward import PAGES, TOKENS, VOCAB, logits
from tests.published import gemma4, qwen4

each_case = pytest.mark.parametrize("case", [gemma4.E2B, qwen4.PUBLISHED], ids=str)

SAMPLE = SampleRequest(Sampling(seed=0), history=[], prompt_len=0, logprobs=None)
PARTS = [(TOKENS[:20], 0, [1, 3]), (TOKENS[20:25], 0, [6]), (TOKENS[25:90], 0, PAGES[:5])]


def last_logits(started, rows):
    out = np.empty((rows, VOCAB), np.float32)
    started.model.kernels.logits(out, started.activations()[:rows])
    return out


@each_case
def test_unread_rows_pauses_and_dropped_sequences_change_no_bit(published, case, variant):
    backend = open_backend(published(case), variant)
    expected = logits(backend, PARTS[2])[-2:]
    for pause in range(len(backend.begin(batch(*PARTS)).layers)):
        started = backend.begin(batch(*PARTS, samples=[[SAMPLE], [], [SAMPLE] * 2]))
        layers, started.layers = started.layers, range(pause)
        started.advance(None)
        started.keep([1, 2])
        for layer in layers[pause:]:
            started.layers = range(layer, layer + 1)
            started.advance(None)
        np.testing.assert_array_equal(last_logits(started, 2), expected)


@each_case
def test_stages_at_every_cut_and_any_chunks_change_no_bit(published, case):
    folder = published(case)
    whole = Checkpoint.open(folder)
    expected, count = logits(open_backend(whole), (TOKENS, 0, PAGES)), len(whole.spec.layers)
    bounds = [0, *whole.spec.cuts, count]
    assert len(bounds) > 2
    stages = [open_backend(Checkpoint.open(folder, x)) for x in map(range, bounds, bounds[1:])]
    # The chunks end on each of the two tokens before an end token, on it, and on the two after it.
    end_token = TOKENS.index(qwen4.END, 4)
    ends = [1, *range(end_token - 1, end_token + 4), len(TOKENS)]
    for start, end in zip([0, *ends], ends, strict=False):
        work = batch((TOKENS[start:end], start, PAGES), samples=[[SAMPLE]])
        for stage in stages:
            started = stage.begin(work)
            started.advance(None)
            work = replace(work, hidden=started.activations())
        np.testing.assert_array_equal(last_logits(started, 1)[0], expected[end - 1])


@each_case
def test_a_table_takes_no_memory_and_outlives_its_folder(published, tmp_path, case):
    larger = case.changed("larger", vocab_size_per_layer_input=9000, ngram_vocab_size_base=9000)
    checkpoint = Checkpoint.open(larger.write(tmp_path / "model"))
    assert checkpoint.weights.nbytes == Checkpoint.open(published(case)).weights.nbytes
    backend = open_backend(checkpoint)
    before = logits(backend, PARTS[2])
    shutil.rmtree(tmp_path / "model")
    np.testing.assert_array_equal(logits(backend, PARTS[2]), before)


@each_case
def test_requests_fail_with_the_cause_once_a_table_is_overwritten(tmp_path, case):
    llm = LLM(case.write(tmp_path), device="cpu")
    (tmp_path / "model.safetensors").write_bytes(b"")
    for _ in range(2):
        with pytest.raises(CheckpointError, match="was overwritten"):
            llm.generate("Hello")


@pytest.mark.parametrize(
    ("case", "path", "value", "cause"),
    [
        (gemma4.E2B, ["per_layer_values"], 16, "within per_layer_values"),
        (gemma4.E2B, ["per_layer_embedding", "size"], 24, "multiple of 16"),
        (gemma4.E2B, ["per_layer_embedding", "norm"], None, "RMS"),
        (gemma4.E2B, ["layers", 0, "per_layer_input", "index"], 6, "within per_layer_values"),
        (gemma4.E2B, ["stateless_tail"], 6, "stateless_tail"),
        (qwen4.PUBLISHED, ["streams"], 17, "streams"),
        (qwen4.PUBLISHED, ["streams"], 3, "norm must have size 192"),
        (qwen4.PUBLISHED, ["hidden_size"], 48, "multiple of 32"),
        (qwen4.PUBLISHED, ["head", "mix", "rank"], 64, "inputs must have size"),
        (qwen4.PUBLISHED, ["layers", 0, "ffn", "hyper", "inputs"], (), "each of its parts"),
        (qwen4.PUBLISHED, ["layers", 1, "ngrams", "size"], 80, "embeddings must have size 80"),
        (qwen4.PUBLISHED, ["layers", 1, "ngrams", "conv", "dilation"], 4, "state must have size"),
    ],
    ids=str,
)
def test_the_kernels_refuse_a_wrong_block(published, monkeypatch, case, path, value, cause):
    def changed(variant, **fields):
        reduce(getitem, path[:-1], fields)[path[-1]] = value
        return _kernels.Transformer(variant, **fields)

    monkeypatch.setattr(model, "Transformer", changed)
    with pytest.raises(ValueError, match=cause):
        open_backend(published(case))
