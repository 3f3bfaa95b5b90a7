"""Files that cannot be run, each refused in one line."""

import gguf
import numpy as np
import pytest

from headway.checkpoints import Checkpoint, EncoderCheckpoint, is_encoder
from headway.checkpoints.gguf.header import read_header
from headway.exceptions import CheckpointError
from headway.llm import LLM
from tests.tiny import write_checkpoint
from tests.tiny_encoders import write_encoder
from tests.tiny_gguf import convert

UP = "blk.1.ffn_up.weight"
WORDS = "tokenizer.ggml."


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "mamba"}, "'mamba' in a GGUF file is not supported"),
        ({"general.type": "adapter"}, "the type 'adapter'"),
        ({"general.architecture": "clip"}, "(mmproj) is not supported; choose the language"),
        ({"general.architecture": "gptoss"}, "Ollama's own layout"),
        ({".vision.block_count": 27}, "Ollama's own layout"),
        ({".nextn_predict_layers": 4}, "only a draft head"),
        ({".feed_forward_length": [160, 160, 160, 96]}, "feed_forward_length differs by layer"),
        ({".expert_count": 8}, "llama.expert_count=8 is not supported"),
        ({".final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
        ({".attention.causal": False}, "attention.causal=False"),
        ({".attention.yet_to_come": [1, 2]}, "attention.yet_to_come"),
        ({".pooling_type": 3}, "an embedder"),
        ({"general.architecture": "nomic-bert", ".pooling_type": 1}, "an embedder"),
        ({".rope.dimension_count": 8}, "rope.dimension_count=8"),
        ({".attention.value_length": 32}, "attention.value_length=32"),
        ({".rope.scaling.type": "longrope"}, "longrope"),
        ({".rope.scaling.attn_factor": 1.2}, "attn_factor=1.2"),
        ({".rope.scaling.factor": 0.5}, "factor is 0.5"),
        ({".rope.freq_base": float("nan")}, "rope.freq_base in the file's metadata"),
        ({".attention.rope_pattern": [True]}, "1 entries for 4 layers"),
        ({".attention.key_length": 24}, "head_dim=24"),
        ({".attention.head_count_kv": 3}, "4 heads cannot share 3"),
        ({".attention.head_count": [4, 4, 4, 2]}, "attention.head_count"),
        ({".feed_forward_length": 2**30}, "not (1073741824, 64)"),
        ({".block_count": None}, "lacks block_count"),
        ({".block_count": 5}, "no tensor blk.4."),
        ({".block_count": 3}, "'blk.3."),
        ({".vocab_size": 500}, "vocab_size is 500, with 416 tokens"),
        ({WORDS + "model": "t5"}, "model='t5'"),
        ({WORDS + "model": "llama"}, "0 scores for 416 tokens"),
        ({WORDS + "pre": "falcon"}, "the pre-tokenizer 'falcon'"),
        ({WORDS + "pre": None}, "newer converter"),
        ({WORDS + "merges": ["t he!"]}, "the merge 't he!'"),
        ({WORDS + "merges": None}, "no merges"),
        ({WORDS + "tokens": ["a"] * 416}, "'a' twice"),
        ({WORDS + "token_type": [1]}, "1 types for 416 tokens"),
        ({WORDS + "eos_token_id": 416}, "eos_token_id is 416"),
        ({WORDS + "bos_token_id": None, WORDS + "add_bos_token": True}, "none is named"),
        ({WORDS + "remove_extra_whitespaces": True}, "remove_extra_whitespaces"),
        ({"tokenizer.chat_template": "{% if %}"}, "chat template is not valid"),
        ({"general.sampling.temp": -1.0}, "temperature in the file's metadata"),
    ],
)
def test_metadata_is_checked(llama, path, refusal, changes, cause):
    line = refusal(llama.changed(changes).write(path))
    assert cause in line
    assert "config.json" not in line


def test_options_that_are_off_are_accepted(llama, path):
    off = {".expert_count": 0, ".attention.causal": True, ".pooling_type": 0, "general.name": "A"}
    assert Checkpoint.open(llama.changed(off).write(path)).spec.head


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3", {".attention.sliding_window": 8}, "without attention.sliding_window_pattern"),
        ("smollm3", {".rope.scaling.type": "yarn"}, "only some of the layers"),
    ],
)
def test_families_have_refusals_of_their_own(tmp_path, path, refusal, family, changes, cause):
    assert cause in refusal(
        convert(write_checkpoint(tmp_path, family)).changed(changes).write(path)
    )


def blocks(name):
    kind = gguf.GGMLQuantizationType[name]
    return kind, np.zeros(gguf.quant_shape_to_byte_shape((160, 256), kind), np.uint8)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (UP, None, f"no tensor {UP}"),
        (UP, np.zeros((64, 160), np.float32), "(64, 160), not (160, 64)"),
        (UP, blocks("IQ2_S"), f"IQ2_S of {UP} is not supported; choose a file in Q4_K_M"),
        (UP, blocks("NVFP4"), "NVFP4"),
        ("blk.0.attn_q.bias", np.zeros(64, np.float32), "blk.0.attn_q.bias"),
        ("rope_freqs.weight", np.zeros(8, np.float32), "not a positive number"),
        ("rope_freqs.weight", np.ones(4, np.float32), "(4,), not (8,)"),
    ],
)
def test_tensors_are_checked(llama, path, refusal, name, tensor, cause):
    assert cause in refusal(llama.changed(tensors={name: tensor}).write(path))


def test_a_file_cut_anywhere_is_called_truncated(llama, path, refusal):
    whole = llama.write(path).read_bytes()
    start = min(tensor.offset for tensor in read_header(path).tensors.values())
    for size in [*range(8, start, 397), start, len(whole) - 1]:
        path.write_bytes(whole[:size])
        assert f"truncated: it has {size:,} bytes" in refusal(path)


def test_no_change_to_a_byte_of_the_header_gets_past_the_checks_as_a_crash(tmp_path, path):
    whole = convert(write_checkpoint(tmp_path, num_hidden_layers=1)).write(path).read_bytes()
    start = min(tensor.offset for tensor in read_header(path).tensors.values())
    rng, refused = np.random.default_rng(0), 0
    for place in [*range(0, 700, 7), *range(700, start, 211), *range(start - 900, start, 7)]:
        path.write_bytes(whole[:place] + rng.bytes(1) + whole[place + 1 :])
        try:
            Checkpoint.open(path).weights.layer(0)
        except CheckpointError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"", "does not start as a GGUF file"),
        (b"<!DOCTYPE html>", "does not start as a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"GGUF\1\0\0\0", "GGUF version 1"),
        (b"GGUF\0\0\0\3", "big-endian"),
    ],
)
def test_other_contents_are_named(path, refusal, start, cause):
    path.write_bytes(start)
    assert cause in refusal(path)


@pytest.mark.parametrize(("skip", "cause"), [(20, "unknown type"), (25, "overlap")])
def test_a_tensor_of_an_unknown_type_or_in_the_wrong_place_is_refused(
    llama, path, refusal, skip, cause
):
    data = bytearray(llama.write(path).read_bytes())
    data[data.index(UP.encode()) + len(UP) + skip] ^= 0x80
    path.write_bytes(data)
    assert cause in refusal(path)


def test_the_parts_of_a_split_model_must_all_be_there(llama, tmp_path, path, refusal):
    llama.write(path, split_max_tensors=15)
    first, second, third = sorted(tmp_path.iterdir())
    assert "one part of a split model" in refusal(second.rename(path))
    assert f"no {second.name}; copy every part" in refusal(first)
    third.rename(second)
    assert f"{second.name} is not part 2" in refusal(first)
    assert "one part of a split model" in refusal(first.rename(path))


def test_a_wrong_path_is_not_taken_for_a_name_on_the_hub(llama, tmp_path, path, refusal):
    assert "no such file" in refusal("models/absent.gguf")
    llama.write(path)
    assert "give the path of a GGUF file in it: model.gguf" in refusal(tmp_path)


def test_the_checkpoint_beside_a_file_never_stands_in_for_it(llama, tmp_path, path):
    write_checkpoint(tmp_path, attention_bias=True)  # which transformers would be asked to run
    path.write_bytes(llama.write(path).read_bytes()[:-1])
    with pytest.raises(CheckpointError, match="truncated"):
        LLM(path)

    write_encoder(tmp_path, "embedder")
    assert not is_encoder(path)
    with pytest.raises(CheckpointError, match="only for language models"):
        EncoderCheckpoint.open(path)
