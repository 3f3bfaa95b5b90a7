"""A causal embedder on the C kernels, in every build that this CPU can run."""

import json

import numpy as np
import pytest

from headway.backends.cpu import CpuEncoder
from headway.backends.interface import Pause
from headway.checkpoints import EncoderCheckpoint
from headway.engine.encoders.input_processor import EncoderInputProcessor
from headway.exceptions import CheckpointError, OutOfMemoryError
from headway.urgency import PriorityClass
from tests.published import gemma4, qwen3_5
from tests.tiny import FAMILIES
from tests.tiny_encoders import sentences, write_causal_embedder

SHORT = ["a", "Café, 日本語 <|endoftext|>", *sentences(3, 7, 12)]
LONG = sentences(90, 120, seed=1)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """SHORT fits in one, and each of LONG takes several."""
    monkeypatch.setattr("headway.backends.cpu.encoder.MAX_BATCH_TOKENS", 100)


class Model:
    def __init__(self, folder, **options):
        checkpoint = EncoderCheckpoint.open(folder)
        self.input_processor = EncoderInputProcessor(checkpoint)
        longest = self.input_processor.max_model_len
        self.backend = CpuEncoder(checkpoint, longest, **options)

    def begin(self, texts, priority_class=PriorityClass.BULK):
        inputs = self.input_processor.texts(texts)
        return self.backend.begin(inputs.tokens, inputs.segments, inputs.lengths, priority_class)

    def run(self, *batches):
        return np.concatenate([finish(self.begin(texts)) for texts in batches])

    def run_all(self):
        return self.run(SHORT, LONG[:1], LONG[1:])


def finish(work):
    while not work.advance(None):
        pass
    return work.results()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_agrees_with_sentence_transformers(tmp_path, family):
    from sentence_transformers import SentenceTransformer

    write_causal_embedder(tmp_path, family, dtype="float32")
    expected = SentenceTransformer(str(tmp_path)).encode(SHORT + LONG)
    np.testing.assert_allclose(Model(tmp_path).run_all(), expected, atol=1e-3)


def test_bfloat16_shards_and_padded_sizes_agree_too(tmp_path, variant):
    from sentence_transformers import SentenceTransformer

    write_causal_embedder(tmp_path, shards=3, hidden_size=48, intermediate_size=72)
    reference = SentenceTransformer(str(tmp_path), model_kwargs={"dtype": "float32"})
    vectors = Model(tmp_path, variant=variant).run_all()
    np.testing.assert_allclose(vectors, reference.encode(SHORT + LONG), atol=1e-2)


def test_int8_barely_turns_a_vector(tiny_causal_embedder, variant):
    whole, rounded = (
        Model(tiny_causal_embedder, variant=variant, int8=each).run_all() for each in (False, True)
    )
    assert 0.995 < (whole * rounded).sum(1).min() < 0.99999


@pytest.mark.parametrize("int8", [False, True])
def test_a_text_gets_the_same_bits_in_any_batch_or_chunks(
    tiny_causal_embedder, variant, int8, monkeypatch
):
    options = {"variant": variant, "int8": int8}
    apart = Model(tiny_causal_embedder, threads=1, **options).run(*([x] for x in SHORT + LONG))
    monkeypatch.setattr("headway.backends.cpu.encoder.MAX_BATCH_TOKENS", 2048)
    together = Model(tiny_causal_embedder, threads=3, **options).run(SHORT + LONG)
    np.testing.assert_array_equal(together, apart)


def test_long_texts_of_each_class_can_be_unfinished_at_once(tiny_causal_embedder):
    model, texts = Model(tiny_causal_embedder), [*LONG, LONG[0][::-1]]
    works = [model.begin([text], each) for text, each in zip(texts, PriorityClass, strict=True)]
    due = Pause(np.zeros(1, np.int32), below=1)
    while not all([work.advance(None) for work in works]):  # noqa: C419 - each must advance
        before = [work.done for work in works]
        for work in works:
            work.advance(due)
        assert [work.done for work in works] == before
    vectors = np.concatenate([work.results() for work in works])
    np.testing.assert_array_equal(vectors, model.run(*([text] for text in texts)))


def test_chunks_shrink_as_attention_grows(tiny_causal_embedder):
    chunks = Model(tiny_causal_embedder).begin(["the tide " * 5000]).chunks
    sizes = [len(chunk.batch.tokens) for chunk in chunks]
    assert sizes == sorted(sizes, reverse=True)
    assert (sizes[0], sizes[-2], sum(sizes)) == (100, 16, 4096)


def test_a_batch_full_of_single_tokens_fits(tiny_causal_embedder):
    model = Model(tiny_causal_embedder)
    vectors = model.run([""] * model.backend.batch_tokens)
    np.testing.assert_array_equal(vectors, np.broadcast_to(model.run([""]), vectors.shape))


def test_a_model_too_large_for_memory_is_refused(tiny_causal_embedder, monkeypatch):
    monkeypatch.setattr("headway.backends.cpu.encoder.available_memory", lambda: 1 << 20)
    with pytest.raises(OutOfMemoryError, match="is available; free some"):
        Model(tiny_causal_embedder)


@pytest.mark.parametrize("case", [gemma4.E2B, qwen3_5.DENSE], ids=str)
def test_a_model_that_keeps_more_than_keys_and_values_is_refused(tmp_path, case):
    (tmp_path / "config.json").write_text(json.dumps(case.config | {"architectures": None}))
    with pytest.raises(CheckpointError, match="as an embedder is not supported"):
        EncoderCheckpoint.open(tmp_path)
