"""BERT and RoBERTa on the C kernels, in every build that this CPU can run."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from headway.backends.cpu import CpuEncoder, _kernels
from headway.backends.cpu.memory import WORKING_MEMORY
from headway.backends.interface import Pause
from headway.checkpoints import EncoderCheckpoint
from headway.engine.encoders.input_processor import EncoderInputProcessor
from headway.exceptions import OutOfMemoryError
from headway.urgency import PriorityClass
from tests.tiny_encoders import FAMILIES, sentences, write_encoder

# Around the edges of a page and of a tile, and past the limit.
TEXTS = [*sentences(1, 4, 13, 14, 15, 30, 31, 46, 200), "A <pad> or [PAD] in the Text"]
QUERY = "what is the tide"


class Model:
    def __init__(self, folder, variant=None, threads=None, int8=False):
        checkpoint = EncoderCheckpoint.open(folder)
        self.input_processor = EncoderInputProcessor(checkpoint)
        self.backend = CpuEncoder(
            checkpoint,
            self.input_processor.max_model_len,
            int8=int8,
            variant=variant,
            threads=threads,
        )

    def begin(self, texts):
        embeds = self.input_processor.kind == "embedder"
        inputs = (
            self.input_processor.texts(texts)
            if embeds
            else self.input_processor.pairs(QUERY, texts)
        )
        return self.backend.begin(
            inputs.tokens, inputs.segments, inputs.lengths, PriorityClass.BULK
        )

    def run(self, texts):
        work = self.begin(texts)
        assert work.advance(None)
        return work.results()


@pytest.fixture(params=["embedder", "reranker"])
def folder(request):
    return request.getfixturevalue(f"tiny_{request.param}")


@pytest.mark.parametrize("family", FAMILIES)
def test_an_embedder_agrees_with_sentence_transformers(tmp_path, family, variant):
    from sentence_transformers import SentenceTransformer

    write_encoder(tmp_path, "embedder", family)
    expected = SentenceTransformer(str(tmp_path)).encode(TEXTS)
    tolerance = 1e-2 if _kernels.encoder_dtype(variant) == "bfloat16" else 1e-3
    np.testing.assert_allclose(Model(tmp_path, variant).run(TEXTS), expected, atol=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reranker_agrees_with_cross_encoder(tmp_path, family, variant):
    from sentence_transformers import CrossEncoder

    write_encoder(tmp_path, "reranker", family)
    pairs = [(QUERY, text) for text in TEXTS]
    expected = CrossEncoder(str(tmp_path)).predict(pairs, activation_fn=lambda logits: logits)
    tolerance = 3e-2 if _kernels.encoder_dtype(variant) == "bfloat16" else 3e-3
    np.testing.assert_allclose(Model(tmp_path, variant).run(TEXTS)[:, 0], expected, atol=tolerance)


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "bfloat16"},
        {"dtype": "float16"},
        {"hidden_act": "gelu_new"},
        {"hidden_act": "silu"},
        {"num_attention_heads": 1},
        {"num_hidden_layers": 1},
    ],
    ids=str,
)
def test_other_types_and_shapes_agree_too(tmp_path, settings, variant):
    from sentence_transformers import SentenceTransformer

    write_encoder(tmp_path, **settings)
    expected = SentenceTransformer(str(tmp_path), model_kwargs={"dtype": "float32"}).encode(TEXTS)
    tolerance = 1e-2 if _kernels.encoder_dtype(variant) == "bfloat16" else 1e-3
    np.testing.assert_allclose(Model(tmp_path, variant).run(TEXTS), expected, atol=tolerance)


@pytest.mark.parametrize("head_dim", [96, 112])
def test_the_attention_scale_is_computed_in_float32(tmp_path, head_dim):
    write_encoder(tmp_path, hidden_size=2 * head_dim, num_attention_heads=2)
    model, checkpoint = Model(tmp_path, "portable"), EncoderCheckpoint.open(tmp_path)
    expected = model.run(TEXTS)

    scale = np.float32(1) / np.sqrt(np.float32(head_dim))
    assert scale != np.float32(head_dim**-0.5)
    layers = (
        replace(x, mixer=replace(x.mixer, scale=float(scale))) for x in checkpoint.spec.layers
    )
    checkpoint = replace(checkpoint, spec=replace(checkpoint.spec, layers=tuple(layers)))
    model.backend = CpuEncoder(checkpoint, model.input_processor.max_model_len, variant="portable")
    np.testing.assert_array_equal(model.run(TEXTS), expected)


def test_the_largest_sums_do_not_overflow(tmp_path, variant):
    """Every input of a matmul is alike, and so is every weight of each output."""
    from sentence_transformers import SentenceTransformer

    path = write_encoder(tmp_path, intermediate_size=4096) / "model.safetensors"
    tensors = {name: tensor.copy() for name, tensor in load_file(path).items()}
    tensors["encoder.layer.2.intermediate.dense.weight"][:] = 0
    tensors["encoder.layer.2.intermediate.dense.bias"][:] = 8
    tensors["encoder.layer.2.output.dense.weight"][:] = np.linspace(-1, 1, 64)[:, None]
    save_file(tensors, path)
    expected = SentenceTransformer(str(tmp_path)).encode(TEXTS)
    np.testing.assert_allclose(Model(tmp_path, variant).run(TEXTS), expected, atol=2e-3)


def test_int8_barely_turns_a_vector(tiny_embedder, variant):
    whole, rounded = (Model(tiny_embedder, variant, int8=each).run(TEXTS) for each in (False, True))
    cosines = (whole * rounded).sum(1) / np.linalg.norm([whole, rounded], axis=2).prod(0)
    assert 0.999 < cosines.min() < 0.999999


@pytest.mark.parametrize("int8", [False, True])
def test_a_sequence_gets_the_same_bits_in_any_batch_on_any_threads(folder, variant, int8):
    single = Model(folder, variant, threads=1, int8=int8)
    alone = np.concatenate([single.run([text]) for text in TEXTS])
    model = Model(folder, variant, threads=3, int8=int8)
    np.testing.assert_array_equal(model.run(TEXTS), alone)
    np.testing.assert_array_equal(model.run(TEXTS[::-1]), alone[::-1])


def test_a_batch_full_of_the_shortest_sequences_fits(tiny_embedder, variant):
    model = Model(tiny_embedder, variant)
    vectors = model.run([""] * (model.backend.batch_tokens // 2))
    np.testing.assert_array_equal(vectors, np.broadcast_to(model.run([""]), vectors.shape))


def test_a_paused_batch_resumes_to_the_same_bits(folder, variant):
    model = Model(folder, variant)
    work = model.begin(TEXTS)
    word = np.zeros(1, np.int32)
    for layer in range(3):
        work.num_layers = layer + 1
        assert not work.advance(Pause(word, below=1))
        assert work.done == layer
        model.run(TEXTS[3:])  # overwrites all the scratch
        assert work.advance(Pause(word, below=0))
    np.testing.assert_array_equal(work.results(), model.run(TEXTS))


def test_a_sequence_longer_than_a_batch_gets_the_same_bits(folder, monkeypatch):
    expected = Model(folder).run(TEXTS[8:9])
    monkeypatch.setattr("headway.backends.cpu.encoder.MAX_BATCH_TOKENS", 20)
    np.testing.assert_array_equal(Model(folder).run(TEXTS[8:9]), expected)


def test_a_model_too_large_for_memory_is_refused_unless_int8_fits(tiny_embedder, monkeypatch):
    checkpoint = EncoderCheckpoint.open(tiny_embedder)
    matrices = len(checkpoint.spec.layers) * checkpoint.spec.max_layer_values
    room = WORKING_MEMORY + checkpoint.weights.embedding_nbytes + matrices * 3 // 2
    monkeypatch.setattr("headway.backends.cpu.encoder.available_memory", lambda: room)
    with pytest.raises(OutOfMemoryError, match="is available; free some, use int8"):
        Model(tiny_embedder)
    assert Model(tiny_embedder, int8=True).backend.description.endswith("int8")
