"""Embedders and rerankers, against sentence-transformers."""

import asyncio
from contextlib import closing
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer

from headway.backends.cpu.encoder import read_out
from headway.backends.interface import Pause
from headway.backends.torch.device import TorchDevice, open_device
from headway.backends.torch.encoder import Pooler, TorchCausalEncoder, TorchEncoder
from headway.checkpoints import EncoderCheckpoint
from headway.checkpoints.encoder.head import Normalize, Pooling, PoolingHead, Projection
from headway.engine.encoders.async_encoder import AsyncEncoder, create_backend
from headway.engine.encoders.input_processor import EncoderInputProcessor
from headway.exceptions import OutOfMemoryError
from headway.urgency import PriorityClass, Urgency
from tests.backends.torch.driver import fill_with_nan
from tests.backends.torch.test_compiling import H100, RTX_3090
from tests.backends.torch.triton_modes import compiled_for
from tests.tiny_encoders import sentences, write_causal_embedder, write_encoder

TEXTS = ["A <pad> or [PAD]", *sentences(1, 200)]
QUERY = "what is the tide"
OPEN_DEVICE = "headway.backends.torch.device.open_device"


class Model:
    def __init__(self, folder, device):
        checkpoint = EncoderCheckpoint.open(folder)
        self.input_processor = EncoderInputProcessor(checkpoint)
        with patch(OPEN_DEVICE, return_value=device):
            longest = self.input_processor.max_model_len
            self.backend = create_backend(checkpoint, longest, "cuda", int8=False)

    def begin(self, texts, priority_class=PriorityClass.BULK):
        embeds = self.input_processor.kind == "embedder"
        inputs = (
            self.input_processor.texts(texts)
            if embeds
            else self.input_processor.pairs(QUERY, texts)
        )
        return self.backend.begin(inputs.tokens, inputs.segments, inputs.lengths, priority_class)

    def run(self, texts, priority_class=PriorityClass.BULK):
        return finish(self.begin(texts, priority_class))


def finish(work):
    while not work.advance(None):
        pass
    return work.results()


@pytest.fixture
def load(device, monkeypatch):
    """Without the check on loading, which would hide a kernel's fault by falling back."""
    for backend in (TorchEncoder, TorchCausalEncoder):
        monkeypatch.setattr(backend, "check", lambda self: None)
    return lambda folder: Model(folder, open_device(device))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {}),
        ("roberta", {"hidden_act": "gelu_new", "num_attention_heads": 1}),
        ("xlm-roberta", {"hidden_act": "silu", "num_attention_heads": 2, "dtype": "bfloat16"}),
    ],
)
def test_an_embedder_agrees(tmp_path, load, family, settings):
    write_encoder(tmp_path, "embedder", family, num_hidden_layers=2, **settings)
    expected = SentenceTransformer(str(tmp_path), model_kwargs={"dtype": "float32"}).encode(TEXTS)
    np.testing.assert_allclose(load(tmp_path).run(TEXTS), expected, atol=1e-3)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_a_reranker_agrees_past_one_tile_and_with_an_uneven_head(tmp_path, load, family):
    shape = {"hidden_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2}
    write_encoder(tmp_path, "reranker", family, **shape)
    pairs = [(QUERY, text) for text in TEXTS]
    expected = CrossEncoder(str(tmp_path)).predict(pairs, activation_fn=lambda logits: logits)
    np.testing.assert_allclose(load(tmp_path).run(TEXTS)[:, 0], expected, atol=5e-3)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_a_causal_embedder_agrees_with_others_between_its_chunks(
    tmp_path, load, family, monkeypatch
):
    monkeypatch.setattr("headway.backends.torch.encoder.CAUSAL_BATCH_TOKENS", 16)
    write_causal_embedder(tmp_path, family, dtype="float32", num_hidden_layers=2)
    model, long, short = load(tmp_path), ["the tide " * 17], ["a", "in"]
    fill_with_nan(model.backend)
    work = model.begin(long)
    assert not work.advance(None)
    between = model.run(short, PriorityClass.INTERACTIVE)
    expected = SentenceTransformer(str(tmp_path)).encode(short + long)
    np.testing.assert_allclose(np.concatenate([between, finish(work)]), expected, atol=1e-4)


@pytest.mark.parametrize("write", [write_encoder, write_causal_embedder])
def test_a_batch_pauses_between_layers_and_resumes(tmp_path, load, write, monkeypatch):
    monkeypatch.setattr("headway.backends.torch.encoder.MULTIPLICATIONS_PER_SM", 1)
    model, pause = load(write(tmp_path, num_hidden_layers=2)), Pause(np.ones(1, np.int32), below=1)
    work, synchronize = model.begin(["a"]), TorchDevice.synchronize

    def interrupt(device):
        synchronize(device)
        pause.word[0] = 0

    with patch.object(TorchDevice, "synchronize", interrupt):
        assert not work.advance(pause)
    model.run(["in"], PriorityClass.INTERACTIVE)
    np.testing.assert_array_equal(finish(work), model.run(["a"]))


def test_nan_stays_in_its_own_sequence(tmp_path, load):
    path = write_encoder(tmp_path, num_hidden_layers=1) / "model.safetensors"
    tensors = {name: tensor.copy() for name, tensor in load_file(path).items()}
    tensors["embeddings.position_embeddings.weight"][9] = np.nan
    save_file(tensors, path)
    vectors = load(tmp_path).run(sentences(2, 12, 2))
    assert np.isfinite(vectors).all(axis=1).tolist() == [True, False, True]


def test_every_pooling_and_step_is_as_on_a_cpu(device):
    rng, lengths = np.random.default_rng(0), np.array([3, 1, 7], np.int32)
    rows, weight, bias = (rng.standard_normal(s, np.float32) for s in [(11, 4), (24, 24), 24])
    dense = partial(Projection, weight / 5, bias)
    steps = dense(tanh=True), Normalize(), dense(tanh=False)
    head = PoolingHead(Pooling.__args__, steps, 24)
    vectors = Pooler(head, device).pool(torch.tensor(rows, device=device), lengths)
    np.testing.assert_allclose(vectors, read_out(head, rows, lengths.tolist()), atol=1e-5)


def test_the_engine_runs_on_the_device(tiny_embedder, device):
    torch_device = open_device(device)
    with patch(OPEN_DEVICE, return_value=torch_device):
        encoder = AsyncEncoder(tiny_embedder, device="cuda")
    with closing(encoder):
        vectors = asyncio.run(encoder.encode(encoder.input_processor.texts(["a"]), Urgency()))
    assert encoder.description.startswith(f"{torch_device.name}, float16")
    expected = SentenceTransformer(str(tiny_embedder)).encode(["a"])
    np.testing.assert_allclose(vectors, expected, atol=1e-3)


@pytest.mark.parametrize("name", ["tiny_embedder", "tiny_causal_embedder"])
def test_a_device_that_is_too_small_is_named(name, load, request):
    with (
        patch("torch.tensor", side_effect=torch.OutOfMemoryError),
        pytest.raises(OutOfMemoryError, match="too little for the model"),
    ):
        load(request.getfixturevalue(name))


@pytest.mark.parametrize(
    ("capability", "gpu", "head_dim"), [(90, H100, 64), (86, RTX_3090, 256)], ids=["sm_90", "sm_86"]
)
def test_attention_compiles_once_and_fits(tmp_path, monkeypatch, capability, gpu, head_dim):
    monkeypatch.setattr(TorchEncoder, "check", lambda self: None)  # nothing runs
    write_encoder(tmp_path, "reranker", hidden_size=head_dim, num_attention_heads=1)
    with compiled_for(capability) as kernels:
        model = Model(tmp_path, gpu)
        for texts in (TEXTS[:1], TEXTS):
            model.run(texts)
    (kernel,) = kernels
    assert kernel.metadata.shared <= gpu.shared_memory
