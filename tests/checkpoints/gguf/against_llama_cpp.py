"""Files that llama.cpp's converter and quantiser write, against their checkpoints and llama-server.

It needs the llama.cpp that the benchmarks install, so it runs only when named:

    pytest tests/checkpoints/gguf/against_llama_cpp.py
    python -m tests.checkpoints.gguf.against_llama_cpp      # writes sample.gguf and sample.json
"""

import json
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from benchmarks.locations import LLAMA_CPP, PEER_MODEL
from headway.checkpoints import Checkpoint, Tokenizer
from headway.checkpoints.gguf.header import read_header
from headway.checkpoints.gguf.vocabulary import read_vocabulary
from tests.backends.cpu.passes import open_backend
from tests.backends.cpu.test_forward import ESSAY, LLAMA3_ROPE, logits
from tests.reference import mean_kl
from tests.tiny import write_checkpoint
from tests.tiny_gguf import WIDE

pytestmark = pytest.mark.skipif(not (LLAMA_CPP / "installed").exists(), reason="needs llama.cpp")

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
MODELS = {  # with no option that the converter drops
    "llama": {"rope_scaling": LLAMA3_ROPE},
    "mistral": {"sliding_window": None},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "qwen2": {"use_sliding_window": False, "vocab_size": 151936, "tie_word_embeddings": True},
    "qwen3": {"rope_scaling": YARN},
    "gemma3_text": {
        "num_hidden_layers": 6,
        "sliding_window_pattern": 6,
        "query_pre_attn_scalar": 64,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
}
KINDS = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K_M", "Q5_K_M", "Q6_K"]
PUBLISHED = LLAMA_CPP / "src" / "models"
VOCABULARIES = ["deepseek-coder", "gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "starcoder"]


def published(name):
    return read_vocabulary(read_header(PUBLISHED / f"ggml-vocab-{name}.gguf").metadata)


def convert(folder, file, *flags):
    converter = [LLAMA_CPP / "venv/bin/python", LLAMA_CPP / "src/convert_hf_to_gguf.py"]
    subprocess.run([*converter, folder, "--outtype=bf16", "--outfile", file, *flags], check=True)
    return file


def quantise(file, target, kind):
    command = [LLAMA_CPP / "build/bin/llama-quantize", "--allow-requantize", file, target, kind]
    subprocess.run(command, check=True, capture_output=True)
    return target


@contextmanager
def llama_server(file):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -c 512 -np 1 -t 1 --log-disable".split()
    with (
        subprocess.Popen([LLAMA_CPP / "build/bin/llama-server", "-m", file, *flags]) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.05)
            yield client
        finally:
            process.terminate()


def ask(file, text, size):
    """llama-server's tokens for the text, and its logprobs of the next one."""
    with llama_server(file) as client:
        tokens = client.post("/tokenize", json={"content": text, "add_special": True}).json()
        body = {"prompt": tokens["tokens"], "n_predict": 1, "n_probs": size}
        # A token of half a character would be held back, with its logprobs.
        reply = client.post("/completion", json=body | {"grammar": "root ::= [a-z]+"}).json()
    listed = reply["completion_probabilities"][0]["top_logprobs"]
    return tokens["tokens"], [each["logprob"] for each in sorted(listed, key=lambda x: x["id"])]


def run(model):
    checkpoint = Checkpoint.open(model)
    tokens = checkpoint.tokenizer.encode(ESSAY, add_special_tokens=True)
    size = checkpoint.vocab_size
    return tokens, logits(open_backend(checkpoint), (tokens, 0, range(32)), vocab_size=size)


def compare(folder, whole, scratch):
    """Both programs round activations to 8 bits on a quantised file, each in its own way. So they
    meet on the same values as floats, which llama.cpp expands."""
    assert mean_kl(run(folder)[1], run(whole)[1]) < 1e-4
    for kind in KINDS:
        file = quantise(whole, scratch / "quantised.gguf", kind)
        tokens, exact = run(expanded := quantise(file, scratch / "f32.gguf", "F32"))
        their_tokens, theirs = ask(expanded, ESSAY, exact.shape[1])
        apart, rounding = mean_kl(theirs, exact[-1]), mean_kl(exact, run(file)[1])
        print(f"{kind}: KL {apart:.5f} from llama-server, and {rounding:.5f} from rounding")
        assert tokens == their_tokens
        assert apart < 0.001
        assert rounding < 0.01


@pytest.mark.parametrize("family", MODELS)
def test_a_random_model(tmp_path, family):
    shape = WIDE | {"num_hidden_layers": 2, "vocab_size": 49152} | MODELS[family]
    folder = write_checkpoint(tmp_path / "model", family, **shape)
    shutil.copy(PEER_MODEL / "tokenizer.json", folder)  # the converter takes only those it knows
    if family == "qwen2":
        published("qwen2").tokenizer().save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | {"bos_token": "<|im_start|>"})
    )
    compare(folder, convert(folder, tmp_path / "whole.gguf"), tmp_path)


def test_a_trained_model_in_parts(tmp_path):
    convert(PEER_MODEL, tmp_path / "whole.gguf", "--split-max-tensors=100")
    compare(PEER_MODEL, tmp_path / "whole-00001-of-00003.gguf", tmp_path)


@pytest.mark.parametrize("name", VOCABULARIES)
def test_a_published_vocabulary(name):
    file, vocabulary = PUBLISHED / f"ggml-vocab-{name}.gguf", published(name)
    tokenizer = Tokenizer(vocabulary.tokenizer(), len(vocabulary.tokens))
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, Path(f"{file}.out").read_text().splitlines(), strict=True):
        tokens = tokenizer.encode(text, add_special_tokens=False)
        assert tokens == list(map(int, line.split()))
        assert tokenizer.decode(tokens) == text


def write_sample(here):
    """As small as can be with Q4_K, Q5_0 and Q6_K tensors."""
    shape = WIDE | {"intermediate_size": 64, "head_dim": 16, "tie_word_embeddings": True}
    text = "Hello world, the tide comes in twice a day 🌊 and the boats rise"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "sample")
        write_checkpoint(
            folder, tokenizer="sentencepiece", vocab_size=400, rope_scaling=LLAMA3_ROPE, **shape
        )
        file = quantise(convert(folder, folder / "whole.gguf"), here / "sample.gguf", "Q4_K_M")
    tokens, logprobs = ask(file, text, 400)
    answers = {"text": text, "tokens": tokens, "logprobs": [round(x, 3) for x in logprobs]}
    (here / "sample.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    write_sample(Path(__file__).parent)
