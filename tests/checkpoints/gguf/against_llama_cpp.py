"""Files that llama.cpp's converter and quantiser write, against their checkpoints and llama.cpp.

It needs the llama.cpp that the benchmarks install, so it runs only when named. With -s it prints
its figures, and -k picks a family:

    pytest -s tests/checkpoints/gguf/against_llama_cpp.py

It also writes the files that other tests keep: sample.gguf with sample.json, and the file of a case
in `tests.published`, with any of the converter's flags:

    python -m tests.checkpoints.gguf.against_llama_cpp
    python -m tests.checkpoints.gguf.against_llama_cpp CASE [FLAG...]
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from benchmarks.locations import LLAMA_CPP, PEER_MODEL
from headway.checkpoints import Checkpoint, Tokenizer
from headway.checkpoints.gguf.header import read_header
from headway.checkpoints.gguf.vocabulary import read_vocabulary
from tests.backends.cpu.passes import open_backend
from tests.backends.cpu.test_forward import ESSAY, LLAMA3_ROPE, logits
from tests.checkpoints.gguf import llama_cpp
from tests.models.test_published import EXACT
from tests.published import all_cases
from tests.reference import kl_by_position
from tests.tiny import write_checkpoint
from tests.tiny_gguf import WIDE

pytestmark = pytest.mark.skipif(not (LLAMA_CPP / "installed").exists(), reason="needs llama.cpp")

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
MODELS = {  # with no option that the converter drops
    "llama": {"rope_scaling": LLAMA3_ROPE},
    "mistral": {"sliding_window": None},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "qwen2": {"use_sliding_window": False, "tie_word_embeddings": True},
    "qwen3": {"rope_scaling": YARN},
    "gemma3_text": {
        "num_hidden_layers": 6,
        "sliding_window_pattern": 6,
        "query_pre_attn_scalar": 64,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
}
UNCONVERTIBLE = [
    "gemma4-12b-text",  # the converter lacks its architecture, and drops the others' options
    "qwen3-moe-unusual",
    "lfm2-moe-other-routing",
    "qwen4-text-other-options",
]
CONVERTIBLE = [*MODELS, *(case for case in all_cases() if case.name not in UNCONVERTIBLE)]
DRAFT_LAYERS = ["mtp_num_hidden_layers", "num_nextn_predict_layers"]
WIDTHS = [
    "hidden_size",
    "intermediate_size",
    "moe_intermediate_size",
    "hidden_size_per_layer_input",
]
TYPES = "Q4_0 IQ4_XS Q4_1 Q3_K Q5_0 IQ3_S Q5_1 Q2_K Q8_0 IQ4_NL Q4_K IQ3_XXS Q5_K MXFP4 Q6_K"
KINDS = ["Q4_K_M", "MXFP4_MOE", "mixed"]
"""A mixed file has all the `TYPES`, matrix by matrix."""
VOCABULARIES = (
    "deepseek-coder gemma-4 gpt-2 llama-bpe llama-spm phi-3 qwen2 qwen35 refact starcoder"
)

TEXT, LENGTH = ESSAY * 6, 255


@pytest.fixture(scope="module")
def convert():
    with llama_cpp.converter() as convert:
        yield convert


def ours(model, tokens):
    """The logits at the positions that `llama_cpp.logprobs` gives, and with its floor."""
    checkpoint = Checkpoint.open(model)
    backend, pages = open_backend(checkpoint, EXACT, threads=1), range(-(-len(tokens) // 16))
    rows = logits(backend, (tokens, 0, pages), vocab_size=checkpoint.vocab_size)
    return rows.clip(min=rows.max(axis=1, keepdims=True) - 16)[-(len(tokens) // 2) :]


def kl(expected, actual):
    """The mean over the positions but the worst tenth. Where two experts nearly tie, the least
    rounding chooses the other one, and that position alone would outweigh all the rest."""
    each = np.sort(kl_by_position(expected, actual))
    return each[: len(each) - len(each) // 10].mean()


def expanded(file, scratch):
    """The same values in float32, on which neither program rounds activations."""
    return llama_cpp.quantise(file, scratch / "f32.gguf", "F32", *as_llama_cpp_runs(file))


def as_llama_cpp_runs(file):
    """Flags for llama-quantize. llama.cpp ignores `yarn_truncate`, and always truncates.
    It knows that GLM's router is a sigmoid only by the published model's sizes."""
    architecture = read_header(file).metadata["general.architecture"]
    if architecture == "deepseek2":
        return "--override-kv", "deepseek2.expert_gating_func=int:2"
    return "--override-kv", f"{architecture}.rope.scaling.yarn_truncate=bool:true"


def compare_whole(folder, whole, scratch):
    exact = expanded(whole, scratch)
    tokens, theirs = llama_cpp.logprobs(exact, TEXT, LENGTH)
    from_folder = kl(ours(folder, tokens), ours(whole, tokens))
    from_theirs = kl(theirs, own := ours(exact, tokens))
    print(f" KL {from_folder:.1e} from the safetensors, and {from_theirs:.1e} from llama.cpp ")
    tokenizer = Checkpoint.open(whole).tokenizer
    assert tokenizer.encode(TEXT, add_special_tokens=True)[:LENGTH] == tokens
    assert from_folder < 1e-5
    assert from_theirs < 2e-5
    assert (kl_by_position(theirs, own) > 0.001).sum() <= 3  # near ties are rare


def compare_quantised(whole, kind, scratch):
    """Both programs round activations to 8 bits on a quantised file, each in its own way. So the
    measure of each is its distance from llama.cpp on the expanded file."""
    file, flags = scratch / "quantised.gguf", as_llama_cpp_runs(whole)
    if kind == "mixed":
        llama_cpp.quantise_in_turn(whole, file, TYPES.split(), *flags)
    else:
        llama_cpp.quantise(whole, file, kind, *flags)
    tokens, exact = llama_cpp.logprobs(expanded(file, scratch), TEXT, LENGTH)
    theirs = kl(exact, llama_cpp.logprobs(file, TEXT, LENGTH)[1])
    own = kl(exact, ours(file, tokens))
    print(f" KL {own:.1e} from the file's exact values, and llama.cpp's is {theirs:.1e} ")
    assert own < 1.5 * theirs


def write(model, folder, *, wide=False):
    """A case, or one of the `MODELS`. A `wide` one has rows of whole blocks in every type, unless
    it is large already."""
    if model in MODELS:
        write_checkpoint(folder, model, **WIDE | {"num_hidden_layers": 2} | MODELS[model])
    else:
        size = (model.write(folder) / "model.safetensors").stat().st_size
        if wide and size < 1e6:
            widths = {name: 256 for name in WIDTHS if model.text_config.get(name)}
            model.changed(model.name, **widths).write(folder)
    llama_cpp.fit_tokenizer(folder)
    return folder


def conversions():
    """Each model with each set of the converter's flags that could change its file."""
    for model in CONVERTIBLE:
        fusions = []
        if not str(model).startswith("qwen4"):  # llama.cpp crashes on its fused attention
            fusions.append("--fuse-qkv")
        if str(model).startswith(("qwen3.5", "qwen4", "gemma4")):  # the converter fails on others
            fusions.append("--fuse-gate-up-exps")
        yield pytest.param(model, [], id=str(model))
        yield pytest.param(model, fusions, id=f"{model}-fused")
        if model not in MODELS and any(map(model.text_config.get, DRAFT_LAYERS)):
            yield pytest.param(model, ["--no-mtp"], id=f"{model}-no-mtp")


@pytest.mark.parametrize(("model", "flags"), list(conversions()))
def test_a_converted_model(convert, tmp_path, model, flags):
    folder = write(model, tmp_path / "model")
    compare_whole(folder, convert(folder, tmp_path / "whole.gguf", *flags), tmp_path)


@pytest.fixture(scope="module", params=CONVERTIBLE, ids=str)
def wide_file(convert, request):
    with tempfile.TemporaryDirectory() as scratch:
        folder = write(request.param, Path(scratch), wide=True)
        yield convert(folder, folder / "whole.gguf")


@pytest.mark.parametrize("kind", KINDS)
def test_a_quantised_model(wide_file, kind):
    if kind == "MXFP4_MOE" and not any("_exps." in x for x in read_header(wide_file).tensors):
        pytest.skip("it has no experts")
    compare_quantised(wide_file, kind, wide_file.parent)


def test_a_trained_model_in_parts(convert, tmp_path):
    convert(PEER_MODEL, tmp_path / "whole.gguf", "--split-max-tensors=100")
    compare_whole(PEER_MODEL, first := tmp_path / "whole-00001-of-00003.gguf", tmp_path)
    compare_quantised(first, "Q4_K_M", tmp_path)


@pytest.mark.parametrize("name", VOCABULARIES.split())
def test_a_published_vocabulary(name):
    file = LLAMA_CPP / "src" / "models" / f"ggml-vocab-{name}.gguf"
    vocabulary = read_vocabulary(read_header(file).metadata)
    # Qwen's own tokenizer composes accents first, as Headway does. llama.cpp does not.
    vocabulary = vocabulary.model_copy(update={"nfc": False})
    tokenizer = Tokenizer(vocabulary.tokenizer(), len(vocabulary.tokens))
    end = "\n__ggml_vocab_test__\n"
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(end).split(end)
    for text, line in zip(texts, Path(f"{file}.out").read_text().splitlines(), strict=True):
        tokens = tokenizer.encode(text, add_special_tokens=False)
        assert tokens == list(map(int, line.split()))
        assert tokenizer.decode(tokens) == text


def write_sample(here):
    """As small as can be with Q4_K, Q5_0 and Q6_K tensors."""
    shape = WIDE | {"intermediate_size": 64, "head_dim": 16, "tie_word_embeddings": True}
    text = "Hello world, the tide comes in twice a day 🌊 and the boats rise"
    with tempfile.TemporaryDirectory() as scratch, llama_cpp.converter() as convert:
        folder = Path(scratch, "sample")
        write_checkpoint(
            folder, tokenizer="sentencepiece", vocab_size=400, rope_scaling=LLAMA3_ROPE, **shape
        )
        whole = convert(folder, folder / "whole.gguf")
        file = llama_cpp.quantise(whole, here / "sample.gguf", "Q4_K_M")
    count = len(Checkpoint.open(file).tokenizer.encode(text, add_special_tokens=True))
    tokens, logprobs = llama_cpp.logprobs(file, f"{text} " * 3, count)
    answers = {"text": text, "tokens": tokens, "logprobs": logprobs[-1].round(3).tolist()}
    (here / "sample.json").write_text(json.dumps(answers) + "\n")


def write_kept_file(name, *flags):
    (case,) = (case for case in all_cases() if case.name == name)
    with tempfile.TemporaryDirectory() as scratch, llama_cpp.converter() as convert:
        folder = write(case, Path(scratch, name))
        case.gguf.parent.mkdir(exist_ok=True)
        shutil.copy(convert(folder, folder / "whole.gguf", *flags), case.gguf)


if __name__ == "__main__":
    if sys.argv[1:]:
        write_kept_file(*sys.argv[1:])
    else:
        write_sample(Path(__file__).parent)
