"""Which models go through transformers, and which are refused."""

import shutil
import sys
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from headway.exceptions import CheckpointError, InvalidRequest, OutOfMemoryError
from headway.hosting.split.planning import plan_stages
from headway.llm import LLM, SamplingParams
from tests.tiny import update_json, write_checkpoint, write_json

OWN_CODE = """
from pathlib import Path
from transformers import GPT2Config, GPT2LMHeadModel

Path({marker!r}).touch()

class OwnConfig(GPT2Config):
    model_type = "own"

class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""


@pytest.fixture
def folder(tiny_architecture, tmp_path):
    return shutil.copytree(tiny_architecture("gpt2"), tmp_path / "model")


def refusal(folder, kind=CheckpointError, **options):
    with pytest.raises(kind) as caught:
        LLM(folder, **options)
    (line,) = str(caught.value).splitlines()
    return line


def reply(folder, **options):
    (output,) = LLM(folder, **options).generate("Hello world", SamplingParams(temperature=0))
    return output.outputs[0].text


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"head_dim": 24}, "head_dim=24"),
        ({"hidden_act": "relu"}, "the activation 'relu'"),
        ({"family": "gemma3_text", "final_logit_softcapping": 9.0}, "final_logit_softcapping=9.0"),
    ],
)
def test_an_option_that_is_not_built_in_goes_through_transformers(tmp_path, caplog, changes, named):
    LLM(write_checkpoint(tmp_path, num_hidden_layers=1, **changes))
    assert f"runs through transformers, because {named} is not built in" in caplog.text


@pytest.mark.parametrize("option", ["final_logit_softcapping", "rope_interleaved"])
def test_an_option_that_transformers_would_ignore_is_refused(tmp_path, option):
    assert option in refusal(write_checkpoint(tmp_path, head_dim=24, **{option: 2}))


def test_the_context_ends_where_rope_would_change(tmp_path, caplog):
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 64, **factors}
    llm = LLM(write_checkpoint(tmp_path, num_hidden_layers=1, rope_scaling=rope))
    assert "its RoPE scaling past 64 tokens" in caplog.text
    with pytest.raises(InvalidRequest, match="64"):
        llm.generate([5] * 65)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "unheard-of"}, "lacks it too"),
        ({"model_type": ["gpt2"]}, "model_type in config.json"),
        ({"model_type": "t5", "architectures": None}, "choose a causal language model"),
        ({"architectures": ["GPT2ForSequenceClassification"]}, "GPT2ForSequenceClassification"),
        ({"is_causal": False}, "attention to later tokens"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"transformers_weights": "adapter_model.bin"}, "transformers_weights"),
        ({"n_layer": 3}, "the weights lack transformer.h.2."),
        ({"n_layer": 1}, "the weights hold transformer.h.1."),
        ({"n_layer": 10**9}, "n_layer in config.json"),
        ({"n_positions": 99}, "has the shape (256, 32), not (99, 32)"),
        ({"n_head": 5}, "divisible by num_heads"),
        ({"n_head": "many"}, "could not read config.json"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changes, named):
    update_json(folder / "config.json", **changes)
    assert named in refusal(folder)


def test_damaged_weights_are_refused(folder):
    path = folder / "model.safetensors"
    save_file({name: x * np.nan for name, x in load_file(path).items()}, path, {"format": "pt"})
    assert "not finite" in refusal(folder)
    path.write_bytes(path.read_bytes()[:-1])
    assert "model.safetensors is damaged" in refusal(folder)


def test_no_file_is_unpickled(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickled" in refusal(folder)
    write_json(folder / "model.safetensors.index.json", {"weight_map": {"x": "pytorch_model.bin"}})
    assert "must end in .safetensors" in refusal(folder)


def test_a_tokenizer_is_made_from_older_files(folder):
    expected, path = reply(folder), folder / "tokenizer.json"
    Tokenizer.from_file(str(path)).model.save(str(folder))
    path.unlink()
    update_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert reply(folder) == expected


def test_a_models_own_code_runs_only_when_trusted(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", tmp_path / "modules")
    monkeypatch.syspath_prepend(tmp_path / "modules")
    marker = tmp_path / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    update_json(folder / "config.json", auto_map=classes)
    expected = reply(folder)  # transformers has a GPT-2 of its own

    update_json(folder / "config.json", model_type="own")
    assert "--trust-remote-code" in refusal(folder)
    assert "True or False" in refusal(folder, InvalidRequest, trust_remote_code="false")
    assert not marker.exists()
    assert reply(folder, trust_remote_code=True) == expected
    assert marker.exists()


def test_without_the_extra_the_refusal_names_it(folder):
    with patch.dict(sys.modules, transformers=None):
        message = refusal(folder)
    assert "'gpt2' is not built in" in message
    assert message.endswith("needs the extra `torch`: in a clone, pip install '.[torch]'")


def test_options_for_built_in_models_are_refused_by_name(folder):
    assert refusal(folder, InvalidRequest, quantize="int8").startswith("quantize is only for")
    assert refusal(folder, InvalidRequest, kv_cache_dtype="int8").startswith("kv_cache_dtype is")
    with pytest.raises(InvalidRequest, match=r"^stages is only for .* the architecture 'gpt2'"):
        plan_stages("request", folder, 2, 1, {}, {}, False)


def test_too_little_memory_is_one_line(folder):
    assert "one page" in refusal(folder, OutOfMemoryError, kv_cache_memory=100)
    with patch("headway.backends.transformers.backend.available_memory", return_value=2**20):
        assert "the model needs 0.50 GiB" in refusal(folder, OutOfMemoryError, device="cpu")


def test_a_file_that_is_overwritten_changes_nothing_in_a_loaded_model(folder):
    path = folder / "model.safetensors"
    tensors = {name: tensor.astype(np.float32) for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})
    llm, params = LLM(folder), SamplingParams(temperature=0, max_tokens=4, logprobs=1)
    (before,) = llm.generate([5, 6, 7], params)

    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))

    assert llm.generate([5, 6, 7], params)[0].outputs == before.outputs
