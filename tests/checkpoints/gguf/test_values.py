"""A file's weights and settings, against the checkpoint that it was made from."""

import json
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest

from headway.backends.cpu.packing import Packer
from headway.checkpoints import Checkpoint
from headway.checkpoints.generation import GenerationDefaults
from headway.checkpoints.quantised import SUPPORTED, Quantised, unpack
from headway.llm import LLM
from headway.models.families import find_family
from tests.backends.cpu.passes import open_backend
from tests.backends.cpu.test_forward import LLAMA3_ROPE, PAGES, TOKENS, logits
from tests.reference import mean_kl
from tests.tiny import END_OF_TEXT, END_OF_TURN, FAMILIES, write_checkpoint
from tests.tiny_gguf import ARCHITECTURES, WIDE, convert

HERE = Path(__file__).parent


def run(model):
    return logits(open_backend(model), (TOKENS, 0, PAGES))


def frequencies(model):
    return [layer.mixer.rope.frequencies for layer in Checkpoint.open(model).spec.layers]


def mixed(name):
    types = {"attn_v": "Q6_K", "attn_k": "F16", "ffn_down": "Q5_0", "token_embd": "Q8_0"}
    return types.get(name.split(".")[-2], "Q4_K")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return convert(write_checkpoint(tmp_path_factory.mktemp("wide"), **WIDE))


@pytest.mark.parametrize("name", SUPPORTED)
def test_any_bytes_are_looked_up_as_the_values_that_the_library_gives(name):
    kind = gguf.GGMLQuantizationType[name]
    shape = gguf.quant_shape_to_byte_shape((400, 768), kind)
    rows = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    with np.errstate(all="ignore"):
        found = Packer().matrix(768, unpack(rows, name)).rows(np.arange(400, dtype=np.int32))
        np.testing.assert_array_equal(found, gguf.dequantize(rows, kind))


@pytest.mark.parametrize(
    "family", [name for name in FAMILIES if name in ARCHITECTURES or find_family(name).gguf]
)
def test_every_family_gives_the_logits_of_its_checkpoint(tmp_path, path, family):
    contents = convert(folder := write_checkpoint(tmp_path, family))
    exact = contents.stored_as("BF16").write(path)
    np.testing.assert_allclose(run(exact), run(folder), atol=1e-4)
    assert mean_kl(run(folder), run(contents.stored_as("Q8_0").write(path))) < 0.01


@pytest.mark.parametrize("kind", [*SUPPORTED, mixed])
def test_every_type_agrees_with_its_floats_and_with_itself_in_any_batch(wide, path, kind):
    contents = wide.stored_as(kind)
    exact = run(contents.as_floats().write(path))
    backend = open_backend(contents.write(path))
    alone = logits(backend, (TOKENS, 0, PAGES))
    assert np.linalg.norm(alone - exact) < 0.03 * np.linalg.norm(exact)

    for start, stop in [(0, 1), (1, 40), (40, 43)]:
        together = logits(backend, (TOKENS[:5], 0, [40]), (TOKENS[start:stop], start, PAGES))
        np.testing.assert_array_equal(together[5:], alone[start:stop])


def test_a_file_that_llama_cpp_wrote_gives_its_tokens_and_logprobs():
    """`against_llama_cpp.py` made both files."""
    expected = json.loads((HERE / "sample.json").read_bytes())
    checkpoint = Checkpoint.open(HERE / "sample.gguf")
    tokens = checkpoint.tokenizer.encode(expected["text"], add_special_tokens=True)
    assert tokens == expected["tokens"]
    size = checkpoint.vocab_size
    last = logits(open_backend(checkpoint), (tokens, 0, PAGES), vocab_size=size)[-1]
    assert mean_kl(expected["logprobs"], last) < 0.005


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
YARN_KEYS = {"type": "yarn", "factor": 4.0, "original_context_length": 1024}


@pytest.mark.parametrize(
    ("family", "scaling", "keys"),
    [
        ("qwen3", YARN, YARN_KEYS),
        ("qwen2", YARN | {"beta_fast": 8.0}, YARN_KEYS | {"yarn_beta_fast": 8.0}),
        ("llama", {"rope_type": "linear", "factor": 2.0}, {"factor": 2.0}),
        ("llama", None, {"type": "none", "factor": 2.0, "attn_factor": 1.0}),
        ("gemma3_text", {"rope_type": "linear", "factor": 8.0}, {"type": "linear", "factor": 8.0}),
    ],
)
def test_rope_scaling_is_that_of_the_checkpoint(tmp_path, path, family, scaling, keys):
    folder = write_checkpoint(tmp_path, family, rope_scaling=scaling, query_pre_attn_scalar=None)
    convert(folder).changed({f".rope.scaling.{k}": v for k, v in keys.items()}).write(path)
    assert Checkpoint.open(path).spec == Checkpoint.open(folder).spec


def test_rope_factors_divide_the_frequencies(tmp_path, path, llama, tiny_model):
    scaled = frequencies(write_checkpoint(tmp_path, rope_scaling=LLAMA3_ROPE))
    factors = np.float32(frequencies(tiny_model)[0]) / np.float32(scaled[0])
    llama.changed(tensors={"rope_freqs.weight": factors}).write(path)
    np.testing.assert_allclose(frequencies(path), scaled, rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "unstated"),
    [
        ("smollm3", {"num_hidden_layers": 8}),
        ("gemma3_text", {"num_hidden_layers": 7, "query_pre_attn_scalar": 32}),
        ("gemma3_text", {"num_hidden_layers": 62, "query_pre_attn_scalar": 16}),
    ],
)
def test_what_the_converter_leaves_out_is_as_in_the_published_models(
    tmp_path, path, family, unstated
):
    usual = {"no_rope_layer_interval": 4} if family == "smollm3" else {"sliding_window_pattern": 6}
    usual |= {"rope_local_base_freq": 1e4, "head_dim": 32, "intermediate_size": 2}
    folder = write_checkpoint(tmp_path, family, **usual, **unstated)
    keys = ["attention.rope_pattern", "attention.sliding_window_pattern", "attention.scale"]
    convert(folder).changed({f".{key}": None for key in [*keys, "rope.freq_base_swa"]}).write(path)
    assert Checkpoint.open(path).spec == Checkpoint.open(folder).spec


def test_sampling_defaults_and_end_tokens_come_from_the_file(llama, path):
    stated = {"temp": 0.6, "top_k": 20, "penalty_repeat": 1.05, "mirostat": 0}
    llama.changed({f"general.sampling.{key}": x for key, x in stated.items()}).write(path)
    ends = frozenset({END_OF_TEXT, END_OF_TURN})
    expected = GenerationDefaults(ends, temperature=0.6, top_k=20, repetition_penalty=1.05)
    assert Checkpoint.open(path).generation == expected


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_fused_queries_keys_and_values_read_as_separate_ones_do(tmp_path, path, family):
    """Llama's rows are reordered, and Qwen2 has biases. Only one of the layers is fused."""
    contents = convert(write_checkpoint(tmp_path, family))
    changes = {}
    for kind in ("weight", "bias") if family == "qwen2" else ("weight",):
        parts = [f"blk.1.attn_{x}.{kind}" for x in "qkv"]
        fused = np.concatenate([contents.tensors[name] for name in parts])
        changes |= dict.fromkeys(parts) | {f"blk.1.attn_qkv.{kind}": fused}
    contents.changed(tensors=changes).write(path)
    np.testing.assert_array_equal(run(path), run(contents.write(tmp_path / "separate.gguf")))


def test_a_draft_head_is_ignored_but_cannot_run_alone(llama, tmp_path, path, refusal):
    keys = {".block_count": 5, ".nextn_predict_layers": 1, ".attention.head_count_kv": [2] * 5}
    both = llama.changed(keys, {"blk.4.nextn.enorm.weight": np.ones(64, np.float32)})
    np.testing.assert_array_equal(run(both.write(path)), run(llama.write(tmp_path / "plain.gguf")))
    layers = dict.fromkeys(name for name in llama.tensors if name.startswith("blk."))
    assert "only a draft head" in refusal(both.changed(tensors=layers).write(path))


def test_a_split_model_opens_from_any_part(llama, tmp_path, path):
    llama.write(path, split_max_tensors=15)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 3
    whole = run(llama.write(path))
    for part in (parts[0], parts[2]):
        np.testing.assert_array_equal(run(part), whole)


def test_a_file_is_known_by_its_start_whatever_its_name(llama, tmp_path):
    assert Checkpoint.open(llama.write(tmp_path / "sha256-0123")).spec.head


def test_a_stage_has_its_own_layers_and_a_tied_head(llama, path):
    llama.changed(tensors={"output.weight": None}).write(path)
    stage = Checkpoint.open(path, range(3, 4))
    whole, last = Checkpoint.open(path).weights, stage.weights
    assert whole.head() is None
    assert stage.spec.embedding is None
    assert len(Checkpoint.open(path, range(1, 3)).spec.layers) == 2
    np.testing.assert_array_equal(last.head(), whole.embedding()["tokens.weight"])
    np.testing.assert_array_equal(last.layer(0)["ffn.up.weight"], whole.layer(3)["ffn.up.weight"])
    assert last.nbytes == last.layer_nbytes[3] + last.head_nbytes


def test_each_layer_is_measured_in_its_own_types(llama, path):
    llama.stored_as(lambda name: "F32" if name.startswith("blk.2.") else "F16").write(path)
    weights = Checkpoint.open(path).weights
    read = [sum(array.nbytes for array in weights.layer(i).values()) for i in range(4)]
    assert weights.layer_nbytes == read
    assert read[2] > read[1]


def test_weights_stay_quantised_and_no_larger_than_in_the_file(wide, path):
    weights = Checkpoint.open(wide.stored_as(mixed).write(path)).weights
    qkv = [weights.layer(0)[f"mixer.{part}.weight"] for part in "qkv"]
    assert [type(part) for part in qkv] == [Quantised, np.ndarray, Quantised]
    assert 0.95 < weights.nbytes / path.stat().st_size < 1


def test_quantize_rounds_floats_and_says_that_it_leaves_the_rest(llama, path, caplog):
    rounded = Checkpoint.open(llama.stored_as("F16").write(path)).as_int8()
    assert rounded.weights.embedding()["tokens.weight"].type == "Q8_0"

    checkpoint = Checkpoint.open(llama.stored_as("Q4_0").write(path))
    assert checkpoint.as_int8() is checkpoint
    LLM(path, quantize="int8")
    assert "quantised already" in caplog.text


@pytest.mark.skipif(not psutil.LINUX, reason="lists the process's mapped files")
def test_the_file_stays_neither_mapped_nor_open(llama, path):
    backend = open_backend(checkpoint := Checkpoint.open(llama.write(path)))
    process = psutil.Process()
    assert str(path) not in [file.path for file in (*process.memory_maps(), *process.open_files())]
    del backend, checkpoint
