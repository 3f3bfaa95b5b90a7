"""Granite 4's dense models, which are saved as hybrids. Every family's tests cover Granite 3."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from headway.checkpoints import Checkpoint
from headway.checkpoints.checkpoint import find_unsupported_feature
from headway.exceptions import CheckpointError
from headway.llm import LLM
from headway.models.families import granite
from tests.backends.cpu.passes import open_backend
from tests.backends.cpu.test_forward import PAGES, TOKENS, logits
from tests.manual import examples
from tests.reference import mean_kl, reference_logprobs
from tests.tiny import update_json, write_checkpoint
from tests.tiny_gguf import convert

HYBRID_KEYS = {
    ".attention.head_count_kv": [2] * 4,
    ".feed_forward_length": 32,
    ".expert_shared_feed_forward_length": 160,
    ".expert_count": 0,
    ".ssm.conv_kernel": 4,
    ".ssm.state_size": 256,
    ".rope.scaling.finetuned": True,
}
"""What llama.cpp's converter adds for a dense hybrid."""


def write_hybrid(folder, **changes):
    is_tied = changes.get("tie_word_embeddings", False)
    write_checkpoint(folder, "granite", dtype="float32", tie_word_embeddings=is_tied)
    tensors = load_file(folder / "model.safetensors")
    for layer in (f"model.layers.{index}" for index in range(4)):
        gate, up, down = (
            tensors.pop(f"{layer}.mlp.{x}_proj.weight") for x in ("gate", "up", "down")
        )
        tensors[f"{layer}.shared_mlp.input_linear.weight"] = np.concatenate([gate, up])
        tensors[f"{layer}.shared_mlp.output_linear.weight"] = down
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {
        "model_type": "granitemoehybrid",
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "layer_types": ["attention"] * 4,
        "num_local_experts": 0,
        "intermediate_size": 32,
        "shared_intermediate_size": 160,
        "position_embedding_type": "rope",
    }
    update_json(folder / "config.json", **config | changes)
    return folder


def run(model):
    return logits(open_backend(model), (TOKENS, 0, PAGES))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": True},
        {"position_embedding_type": "nope", "layer_types": ["full_attention"] * 4},
    ],
)
def test_a_dense_hybrid_gives_the_logits_of_transformers(tmp_path, changes):
    folder = write_hybrid(tmp_path, **changes)
    assert mean_kl(reference_logprobs(folder, TOKENS), run(folder)) < 1e-5


@pytest.mark.parametrize(("positions", "has_rope"), [("rope", True), ("nope", False)])
def test_a_converted_hybrid_gives_the_logits_of_its_checkpoint(tmp_path, positions, has_rope):
    folder = write_hybrid(tmp_path / "hybrid", position_embedding_type=positions)
    contents = convert(write_checkpoint(tmp_path / "plain", "granite", dtype="float32"))
    keys = HYBRID_KEYS | {".rope.scaling.finetuned": has_rope}
    np.testing.assert_array_equal(
        run(contents.changed(keys).write(tmp_path / "a.gguf")), run(folder)
    )


def test_a_file_without_an_attention_scale_has_the_usual_one(tmp_path):
    contents = convert(write_checkpoint(tmp_path, "granite")).changed({".attention.scale": None})
    assert Checkpoint.open(contents.write(tmp_path / "a.gguf")).spec.layers[0].mixer.scale == 0.25


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({".attention.head_count_kv": [2, 0, 2, 2]}, "attention.head_count_kv"),
        ({".expert_count": 4}, "granite.expert_count=4"),
        ({".logit_scale": None}, "lacks logit_scale"),
    ],
)
def test_a_file_that_is_not_dense_granite_is_refused(tmp_path, keys, cause):
    contents = convert(write_checkpoint(tmp_path, "granite")).changed(HYBRID_KEYS | keys)
    with pytest.raises(CheckpointError, match=cause):
        Checkpoint.open(contents.write(tmp_path / "a.gguf"))


@pytest.mark.parametrize(
    ("changes", "feature"),
    [
        ({}, None),
        ({"layer_types": ["attention", "mamba"] * 2}, "a Mamba layer"),
        ({"layer_types": None}, "a Mamba layer"),
        ({"num_local_experts": 4}, None),
        ({"attention_bias": True}, "attention_bias=True"),
    ],
)
def test_only_a_hybrid_without_mamba_is_built_in(tmp_path, changes, feature):
    assert find_unsupported_feature(write_hybrid(tmp_path, **changes)) == feature


def test_a_hybrid_with_mamba_layers_runs_through_transformers(tmp_path, caplog):
    from transformers import AutoConfig, AutoModelForCausalLM

    small = {"mamba_d_state": 4, "mamba_n_heads": 2, "mamba_chunk_size": 8, "num_hidden_layers": 2}
    folder = write_hybrid(tmp_path, layer_types=["mamba", "attention"], **small)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    LLM(folder, max_model_len=32, max_num_seqs=2)
    assert "runs through transformers, because a Mamba layer is not built in" in caplog.text


def test_the_family_in_the_manual_is_the_one_that_is_built_in(tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path, "granite")
    models = folder, convert(folder).write(tmp_path / "a.gguf")
    built_in = [run(model) for model in models]
    exec(examples("docs/internals/adding-a-model.md"), page := {"__name__": __name__})
    monkeypatch.setattr(granite, "FAMILIES", page["FAMILIES"])
    np.testing.assert_array_equal([run(model) for model in models], built_in)
