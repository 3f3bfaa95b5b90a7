import codecs
import json
import subprocess
import sys

import pytest

from headway.checkpoints import Checkpoint
from headway.checkpoints.generation import GenerationDefaults
from tests.tiny import END_OF_TURN, update_json, write_checkpoint, write_json

JSON_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"model_type": None}, "lacks model_type"),
        ({"model_type": ["llama"]}, "architecture"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"attention_bias": True}, "attention_bias"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"full_attention": 3}}, "rope_parameters"),
        ({"rope_scaling": {"rope_type": "linear"}}, "lacks factor"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"attention.scale": 0.5}, "attention.scale"),
        ({"attention.rope_pattern": [False]}, "attention.rope_pattern"),
        ({"hidden_act": "relu"}, "relu"),
        ({"layer_types": 4 * ["linear_attention"]}, "linear_attention"),
        ({"layer_types": ["full_attention"]}, "1 entries for 4 layers"),
        ({"layer_types": 4 * ["sliding_attention"], "sliding_window": 8}, "layer_types of llama"),
        (
            {"rope_parameters": {"rope_theta": 5e4}, "rope_scaling": {"type": "linear"}},
            "rope_scaling beside rope_parameters",
        ),
        (
            {"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5e4}},
            "put them under full_attention",
        ),
        ({"head_dim": 24}, "head_dim=24"),
        ({"head_dim": 528}, "head_dim=528"),
        ({"hidden_size": 63}, "hidden_size=63"),
        ({"intermediate_size": 161}, "intermediate_size=161"),
        ({"num_key_value_heads": 3}, "num_key_value_heads (3)"),
        ({"num_attention_heads": 0}, "num_attention_heads in config.json is 0"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"vocab_size": "many"}, "vocab_size in config.json is 'many'"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"rope_theta": 0}, "rope_theta"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(folder, refusal, changes, named):
    update_json(folder / "config.json", **changes)
    assert named in refusal(folder)


def test_yarn_is_refused_where_layers_would_need_different_attention_scales(tmp_path, refusal):
    yarn = {"rope_type": "yarn", "factor": 2.0}
    assert "yarn" in refusal(write_checkpoint(tmp_path, "smollm3", rope_scaling=yarn))


def test_options_that_change_nothing_are_accepted(folder):
    before = Checkpoint.open(folder).spec
    update_json(
        folder / "config.json",
        mlp_bias=False,
        partial_rotary_factor=1.0,
        rope_scaling=None,
        quantization_config=None,
        attention_dropout=0.1,
        written_by="someone",
    )
    assert Checkpoint.open(folder).spec == before


@pytest.mark.parametrize("filename", JSON_FILES)
@pytest.mark.parametrize("content", [b"", b'{"a": ', b"[]", b"\xff\xd8\xff", b"[" * 100_000])
def test_a_damaged_json_file_is_named(folder, refusal, filename, content):
    (folder / filename).write_bytes(content)
    assert f"{filename} is damaged" in refusal(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(folder, encoding):
    def summary():
        checkpoint = Checkpoint.open(folder)
        ids = checkpoint.tokenizer.encode("Café 日本語", add_special_tokens=True)
        return checkpoint.spec, checkpoint.generation, ids

    before = summary()
    for path in (folder / filename for filename in JSON_FILES):
        path.write_bytes(codecs.encode(path.read_text("utf-8").replace("\n", "\r\n"), encoding))
    assert summary() == before


@pytest.mark.parametrize("filename", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, refusal, filename):
    (folder / filename).unlink()
    assert f"has no {filename}" in refusal(folder)


def test_a_dangling_link_is_not_taken_for_an_absent_file(folder, refusal):
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").symlink_to("gone")
    assert "generation_config.json" in refusal(folder)


def test_a_path_that_is_no_folder_is_refused(folder, refusal):
    assert "give the folder" in refusal(folder / "model.safetensors")
    for name in (folder / "absent", "./absent", "a/b/c", "~nobody-at-all/model", "a\nb", ""):
        assert "no such folder" in refusal(name)


def test_every_end_of_turn_id_is_collected(folder):
    update_json(folder / "config.json", eos_token_id=7)
    write_json(folder / "generation_config.json", {"eos_token_id": [8, 9]})
    assert Checkpoint.open(folder).generation.eos_token_ids == {7, 8, 9, END_OF_TURN}


def test_sampling_defaults_are_read_and_are_otherwise_neutral(folder):
    stated = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}
    eos = frozenset({END_OF_TURN})
    write_json(folder / "generation_config.json", stated | {"min_p": None})
    assert Checkpoint.open(folder).generation == GenerationDefaults(eos, **stated)

    (folder / "generation_config.json").unlink()
    assert Checkpoint.open(folder).generation == GenerationDefaults(eos)


def test_a_bad_sampling_default_is_refused(folder, refusal):
    write_json(folder / "generation_config.json", {"top_p": 90})
    assert "top_p in generation_config.json is 90" in refusal(folder)


def test_opening_a_folder_imports_nothing_heavy(folder):
    program = (
        "import json, sys; from headway.checkpoints import Checkpoint; "
        "Checkpoint.open(sys.argv[1]); print(json.dumps(list(sys.modules)))"
    )
    modules = json.loads(subprocess.check_output([sys.executable, "-c", program, folder]))
    assert not {"torch", "transformers", "huggingface_hub"} & set(modules)
    assert [name for name in modules if ".families." in name] == ["headway.models.families.llama"]
