import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from headway.checkpoints import Checkpoint
from headway.checkpoints.quantised import Quantised, to_int8
from headway.exceptions import CheckpointError
from headway.models.families import find_family, llama
from tests.published import granite_moe, qwen3_5, qwen3_moe
from tests.tiny import FAMILIES, update_json, write_checkpoint

UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def replace_tensor(folder: Path, name: str, tensor: np.ndarray | None) -> None:
    tensors = load_file(folder / "model.safetensors") | {name: tensor}
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    return write_checkpoint(tmp_path, dtype="float32")


def read_all(checkpoint: Checkpoint) -> list[np.ndarray]:
    weights = checkpoint.weights
    arrays = [*weights.embedding().values(), weights.head(), *weights.final_norm().values()]
    for index in range(len(checkpoint.spec.layers)):
        arrays += weights.layer(index).values()
    return [array for array in arrays if array is not None]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("family", FAMILIES)
def test_dtype_and_nbytes_describe_what_is_read(tmp_path, family, dtype):
    checkpoint = Checkpoint.open(write_checkpoint(tmp_path, family, dtype=dtype, shards=2))

    arrays = read_all(checkpoint)

    assert checkpoint.weights.dtype.name == dtype
    assert checkpoint.weights.nbytes == sum(array.nbytes for array in arrays)
    assert {(array.ndim, array.dtype.name) for array in arrays} == {(1, "float32"), (2, dtype)}
    assert all(array.flags.c_contiguous and array.flags.writeable for array in arrays)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stage_reads_exactly_the_tensors_that_its_blocks_list(tmp_path, family):
    folder = write_checkpoint(tmp_path, family)
    whole, stage = Checkpoint.open(folder), Checkpoint.open(folder, range(1, 3))

    assert stage.spec.layers == whole.spec.layers[1:3]
    assert (stage.spec.embedding, stage.spec.final_norm, stage.spec.head) == (None, None, None)
    assert stage.weights.nbytes == sum(whole.weights.layer_nbytes[1:3])
    for index, layer in enumerate(stage.spec.layers):
        tensors = stage.weights.layer(index)
        assert {name: x.shape for name, x in tensors.items()} == layer.tensors(64)
        np.testing.assert_equal(tensors, whole.weights.layer(index + 1))


@pytest.mark.skipif(not psutil.LINUX, reason="lists the process's mapped files")
def test_no_file_stays_mapped_or_open(folder):
    checkpoint = Checkpoint.open(folder)
    arrays = read_all(checkpoint)

    process = psutil.Process()
    held = [file.path for file in (*process.memory_maps(), *process.open_files())]
    assert arrays
    assert str(folder / "model.safetensors") not in held


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (UP, None, f"lack {UP}"),
        ("lm_head.weight", None, "lack lm_head.weight"),
        (UP, np.zeros((64, 160), np.float32), "(64, 160), not (160, 64)"),
        (UP, np.zeros((160, 64), np.int8), f"I8 of {UP}"),
        ("model.layers.0.self_attn.o_proj.bias", np.zeros(64, np.float32), "o_proj.bias"),
        ("model.layers.4.input_layernorm.weight", np.zeros(64, np.float32), "layers.4"),
    ],
)
def test_tensors_are_verified_when_opened(folder, refusal, name, tensor, cause):
    replace_tensor(folder, name, tensor)
    assert cause in refusal(folder)


EXPERT = "model.layers.1.mlp.experts.{}.up_proj.weight"
TEXT_LAYER = "model.language_model.layers.0"


@pytest.mark.parametrize(
    ("case", "name", "shape", "cause"),
    [
        (qwen3_moe.MOE, EXPERT.format(2), None, f"lack {EXPERT.format(2)}"),
        (qwen3_moe.MOE, EXPERT.format(4), (32, 32), f"hold {EXPERT.format(4)}"),
        (qwen3_5.MOE, f"{TEXT_LAYER}.mlp.experts.down_proj", (6, 32, 64), "not (6, 64, 32)"),
        (qwen3_5.DENSE, f"{TEXT_LAYER}.linear_attn.conv1d.weight", (160, 4, 1), "(160, 4, 1)"),
        (granite_moe.MOE, "model.layers.0.shared_mlp.input_linear.weight", (8, 64), "no place"),
    ],
    ids=["expert missing", "expert too many", "transposed", "MLX", "shared expert"],
)
def test_tensors_in_another_layout_are_refused(tmp_path, refusal, case, name, shape, cause):
    replace_tensor(case.write(tmp_path, dtype="float32"), name, shape and np.ones(shape, "f4"))
    assert cause in refusal(tmp_path)


def test_a_layers_experts_must_have_one_type(tmp_path, refusal):
    qwen3_moe.MOE.write(tmp_path, dtype="float32")
    replace_tensor(tmp_path, EXPERT.format(2), np.ones((32, 32), np.float16))
    assert f"a mix of F16 and F32 in {EXPERT.format('*')}" in refusal(tmp_path)


def test_int8_rounds_experts_but_not_what_steers_them(published):
    checkpoint = Checkpoint.open(published(qwen3_5.MOE))
    weights, rounded = checkpoint.weights, checkpoint.as_int8().weights
    exact, layer = weights.layer(0), rounded.layer(0)

    matrices = {name for name, x in layer.items() if name.endswith("weight") and x.shape[1:]}
    kept = {name.split(".")[1] for name in matrices if isinstance(layer[name], np.ndarray)}
    assert kept == {"router", "shared_gate", "alpha", "beta"}
    for name in ("ffn.experts.up.weight", "ffn.experts.down.weight"):
        np.testing.assert_array_equal(layer[name][5].data, to_int8(exact[name][5]).data)
    np.testing.assert_array_equal(rounded.head().data, to_int8(weights.head()).data)
    read = [each for x in layer.values() for each in (x if len(x.shape) == 3 else [x])]
    size = sum((x.data if isinstance(x, Quantised) else x).nbytes for x in read)
    assert rounded.layer_nbytes[0] == size


def test_redundant_tensors_are_ignored(folder):
    replace_tensor(folder, "model.layers.0.self_attn.rotary_emb.inv_freq", np.ones(8, np.float32))
    replace_tensor(folder, HEAD, load_file(folder / "model.safetensors")[EMBEDDING])
    update_json(folder / "config.json", tie_word_embeddings=True)
    assert Checkpoint.open(folder).weights.head() is None


def test_a_family_names_the_tensors_that_it_does_not_use(folder, refusal, monkeypatch):
    replace_tensor(folder, "model.visual.blocks.0.weight", np.ones((2, 2), np.float16))
    assert "model.visual.blocks.0.weight" in refusal(folder)
    family = replace(find_family("llama"), unused_tensors=("model.visual.*",))
    monkeypatch.setattr(llama, "FAMILIES", [family])
    assert Checkpoint.open(folder).weights.dtype == np.float32


def test_a_tied_head_that_differs_in_one_value_is_kept_whole_split_and_in_int8(folder):
    embedding = load_file(folder / "model.safetensors")[EMBEDDING]
    head = embedding.copy()
    head[-1, -1] += 1
    replace_tensor(folder, HEAD, head)
    untied = Checkpoint.open(folder)
    update_json(folder / "config.json", tie_word_embeddings=True)

    whole, first, last = (Checkpoint.open(folder, x) for x in (None, range(1), range(3, 4)))

    assert whole.weights.nbytes == untied.weights.nbytes
    assert np.array_equal(first.weights.embedding()["tokens.weight"], embedding)
    for part in (whole, last):
        assert np.array_equal(part.weights.head(), head)
        assert part.as_int8().weights.head().floats()[-1, -1] == pytest.approx(head[-1, -1], 0.05)


def test_a_tied_head_of_the_wrong_shape_is_refused(folder, refusal):
    update_json(folder / "config.json", tie_word_embeddings=True)
    replace_tensor(folder, HEAD, np.zeros((3, 64), np.float32))
    assert f"{HEAD} has the shape (3, 64)" in refusal(folder)


def test_weights_that_transformers_would_take_from_other_files_are_refused(
    folder, refusal, monkeypatch
):
    (folder / "adapter_config.json").write_text("{}")
    monkeypatch.setattr("headway.checkpoints.safetensors.find_spec", lambda name: name == "peft")
    assert "merge the adapter" in refusal(folder)
    update_json(folder / "config.json", transformers_weights="other.safetensors")
    assert "transformers_weights" in refusal(folder)
    multimodal = qwen3_5.DENSE.write(folder / "multimodal")
    update_json(multimodal / "config.json", transformers_weights="other.safetensors")
    assert "transformers_weights" in refusal(multimodal)


@pytest.mark.parametrize("size", [0, 4, 100, 100_000])
def test_a_truncated_file_is_refused(folder, refusal, size):
    os.truncate(folder / "model.safetensors", size)
    assert "model.safetensors is damaged" in refusal(folder)


def test_a_file_that_changes_after_opening_is_an_error_not_garbage(folder):
    checkpoint = Checkpoint.open(folder)

    os.truncate(folder / "model.safetensors", 100_000)
    with pytest.raises(CheckpointError, match="shrank"):
        read_all(checkpoint)

    (folder / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match="No such file"):
        read_all(checkpoint)


def test_pickled_weights_are_not_loaded(folder, refusal):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickled" in refusal(folder)


def test_a_missing_shard_is_named(tmp_path, refusal):
    folder = write_checkpoint(tmp_path / "sharded", shards=2)
    (folder / "model-00002-of-00002.safetensors").unlink()
    assert "has no model-00002-of-00002.safetensors" in refusal(folder)


def test_an_index_cannot_point_outside_its_folder(folder, refusal):
    sharded = write_checkpoint(folder / "sharded", shards=2)
    update_json(sharded / "model.safetensors.index.json", weight_map={UP: "../model.safetensors"})
    assert "not the name of a file beside it" in refusal(sharded)
