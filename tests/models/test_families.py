"""Each family's spec and weights, run as its blocks describe, give transformers' model."""

import pkgutil
from importlib import import_module

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from headway.checkpoints import Checkpoint, EncoderCheckpoint
from headway.checkpoints.source import read_object
from headway.exceptions import CheckpointError
from headway.models import families
from headway.models.blocks.attention import SlidingAttention
from headway.models.decoder import DecoderConfig
from headway.scheduling.tokens.state import FullKV, SlidingWindowKV
from tests.reference import mean_kl, reference_logprobs, reference_model
from tests.tiny import FAMILIES, NUM_TOKENS, update_json, write_checkpoint
from tests.tiny_encoders import write_encoder

TOKENS = np.random.default_rng(0).integers(NUM_TOKENS, size=60).tolist()

LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
BY_LAYER = {"full_attention": LINEAR, "sliding_attention": {"rope_type": "default"}}


def norm(x, block, weights, name):
    if block is None:
        return x
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + block.eps) * weights[f"{name}.weight"]


def linear(x, weights, name):
    return x @ weights[f"{name}.weight"].astype(np.float64).T + weights.get(f"{name}.bias", 0)


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


def rotate(x, rope):
    if rope is None:
        return x
    angles = np.outer(np.arange(len(x)), rope.frequencies)[:, None]
    low, high = np.split(x, 2, axis=-1)
    turned = (low + 1j * high) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=-1)


def attention(x, block, weights):
    q, k, v = (linear(x, weights, f"mixer.{p}").reshape(len(x), -1, block.head_dim) for p in "qkv")
    q = rotate(norm(q, block.qk_norm, weights, "mixer.q_norm"), block.rope)
    k = rotate(norm(k, block.qk_norm, weights, "mixer.k_norm"), block.rope)
    k, v = (part.repeat(block.heads // block.kv_heads, axis=1) for part in (k, v))

    scores = np.einsum("ihd,jhd->hij", q, k) * block.scale
    distance = np.subtract.outer(range(len(x)), range(len(x)))
    window = block.window if isinstance(block, SlidingAttention) else len(x)
    scores[:, (distance < 0) | (distance >= window)] = -np.inf
    mixed = np.einsum("hij,jhd->ihd", np.exp(log_softmax(scores)), v)
    return linear(mixed.reshape(len(x), -1), weights, "mixer.o")


def dense(x, block, weights):
    gate = linear(x, weights, "ffn.gate")
    if block.activation == "silu":
        gate = gate / (1 + np.exp(-gate))
    else:
        gate = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
    return linear(gate * linear(x, weights, "ffn.up"), weights, "ffn.down")


def logprobs(checkpoint: Checkpoint, tokens: list[int]):
    spec, table = checkpoint.spec, checkpoint.weights.embedding()["tokens.weight"]
    x = table[tokens].astype(np.float64) * spec.embedding.scale
    for index, layer in enumerate(spec.layers):
        weights = checkpoint.weights.layer(index)
        for name, run in [("mixer", attention), ("ffn", dense)]:
            y = run(norm(x, layer.before, weights, f"{name}.before"), getattr(layer, name), weights)
            x += layer.residual_scale * norm(y, layer.after, weights, f"{name}.after")
    head = checkpoint.weights.head()
    ends = {
        "norm.weight": checkpoint.weights.final_norm()["weight"],
        "head.weight": table if head is None else head,
    }
    return log_softmax(
        spec.head.scale * linear(norm(x, spec.final_norm, ends, "norm"), ends, "head")
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in FAMILIES),
        ("llama", {"dtype": "float16", "shards": 3, "tie_word_embeddings": True}),
        ("llama", {"dtype": "float32", "head_dim": None, "num_key_value_heads": 4}),
        ("llama", {"rope_scaling": LLAMA3, "head_dim": 32}),
        ("mistral", {"sliding_window": None}),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 0]}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 24}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen3", {"rope_scaling": YARN}),
        ("gemma3_text", {"rope_scaling": LINEAR}),
        ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("gemma3_text", {"rope_scaling": {"factor": 2.0}, "rope_parameters": BY_LAYER}),
        ("llama", {"rope_scaling": LINEAR, "rope_parameters": YARN}),
        ("llama", {"hidden_activation": "gelu_new", "query_pre_attn_scalar": 64}),
        ("llama", {"no_rope_layer_interval": 2}),
        ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 64}),
        ("mistral", {"use_sliding_window": False}),
        ("smollm3", {"layer_types": 4 * ["sliding_attention"], "sliding_window": 8}),
        ("gemma3_text", {"layer_types": ["full_attention"] + 3 * ["sliding_attention"]}),
    ],
)
def test_a_checkpoint_means_what_it_does_to_transformers(tmp_path, family, options):
    folder = write_checkpoint(tmp_path, family, **options)

    actual = logprobs(Checkpoint.open(folder), TOKENS)

    assert mean_kl(reference_logprobs(folder, TOKENS), actual) < 1e-6


@pytest.mark.parametrize("shards", [1, 3])
def test_a_trained_head_is_used_though_the_config_ties_it(tmp_path, shards):
    folder = write_checkpoint(tmp_path, shards=shards)
    update_json(folder / "config.json", tie_word_embeddings=True)

    actual = logprobs(Checkpoint.open(folder), TOKENS)

    assert mean_kl(reference_logprobs(folder, TOKENS), actual) < 1e-6


def test_a_tied_head_that_is_stored_alone_is_the_embedding_too(tmp_path):
    folder = write_checkpoint(tmp_path, dtype="float32")
    update_json(folder / "config.json", tie_word_embeddings=True)
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.embed_tokens.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    actual = logprobs(Checkpoint.open(folder), TOKENS)

    assert mean_kl(reference_logprobs(folder, TOKENS), actual) < 1e-6


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_saved_again_by_transformers_reads_the_same(tmp_path, family):
    scaling = {"rope_scaling": LINEAR, "rope_theta": 50_000.0}
    old = write_checkpoint(tmp_path / "old", family, **scaling)
    new = write_checkpoint(tmp_path / "new", family, seed=1)
    reference_model(old).save_pretrained(new)

    before, after = Checkpoint.open(old), Checkpoint.open(new)

    assert "rope_parameters" in (new / "config.json").read_text()
    assert after.spec == before.spec
    np.testing.assert_allclose(logprobs(after, TOKENS), logprobs(before, TOKENS))


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        LINEAR,
        {"type": "linear", "factor": 2.0},
        LLAMA3,
        YARN,
        YARN | {"attention_factor": 1.25, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    ],
)
def test_rope_frequencies_are_those_of_transformers(tmp_path, spelling, scaling):
    theta = {"rope_theta": 500_000.0}
    options = {spelling: scaling} | theta if spelling == "rope_scaling" else {}
    options.setdefault(spelling, scaling | theta)
    folder = write_checkpoint(tmp_path, head_dim=128, num_hidden_layers=1, **options)

    mixer = Checkpoint.open(folder).spec.layers[0].mixer

    rotary = reference_model(folder).model.rotary_emb
    np.testing.assert_allclose(mixer.rope.frequencies, rotary.inv_freq, rtol=5e-7)
    assert mixer.scale == pytest.approx(rotary.attention_scaling**2 / 128**0.5)


def test_every_family_is_registered():
    names = (module.name for module in pkgutil.iter_modules(families.__path__))
    modules = {name: import_module(f"{families.__name__}.{name}") for name in names}
    found = {each.model_type: name for name, module in modules.items() for each in module.FAMILIES}
    assert found == families.MODEL_TYPES


def test_a_family_may_implement_an_option_that_the_others_refuse(tmp_path):
    class Capped(DecoderConfig):
        final_logit_softcapping: float | None = None

    folder = write_checkpoint(tmp_path, final_logit_softcapping=30.0)
    fields = read_object(folder / "config.json")
    assert Capped.read(fields).final_logit_softcapping == 30
    with pytest.raises(CheckpointError, match="attention_bias"):
        Capped.read(fields | {"attention_bias": True})


def test_yarn_lengthens_the_context(tmp_path):
    folder = write_checkpoint(tmp_path, rope_scaling=YARN, max_position_embeddings=512)
    assert Checkpoint.open(folder).spec.max_len == 2048


def test_each_mixer_declares_the_state_that_it_keeps(tmp_path):
    layers = Checkpoint.open(write_checkpoint(tmp_path, "gemma3_text")).spec.layers
    assert [layer.mixer.state for layer in layers] == 2 * [
        SlidingWindowKV(64, 2, 24),
        FullKV(64, 2),
    ]


def test_an_encoder_ignores_the_fields_of_language_models(tmp_path):
    before = EncoderCheckpoint.open(folder := write_encoder(tmp_path, "reranker")).spec
    update_json(folder / "config.json", tie_word_embeddings=None, eos_token_id="</s>")
    assert EncoderCheckpoint.open(folder).spec == before
