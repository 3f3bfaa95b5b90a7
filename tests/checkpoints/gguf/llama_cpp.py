"""Runs the programs of the llama.cpp that the benchmarks install."""

import json
import math
import os
import struct
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, normalizers

from benchmarks.locations import LLAMA_CPP
from headway.checkpoints.gguf.header import read_header
from tests.tiny import tokenizer_json

GLM_TOKENS = ["[gMASK]", "<|user|>", "<|observation|>"]


@contextmanager
def converter():
    """Gives `convert(folder, file, *flags)`, which writes BF16."""
    command = [LLAMA_CPP / "venv/bin/python", Path(__file__).with_name("converter.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    source = os.environ | {"PYTHONPATH": str(LLAMA_CPP / "src")}
    with subprocess.Popen(command, env=source, **pipes) as process:

        def convert(folder, file, *flags):
            log = file.with_suffix(".log")
            arguments = [log, folder, "--outtype=bf16", "--outfile", file, *flags]
            print(json.dumps(list(map(str, arguments))), file=process.stdin, flush=True)
            assert process.stdout.readline() == "0\n", log.read_text()[-2000:]
            return file

        yield convert


def fit_tokenizer(folder):
    """Changes a random checkpoint's tokenizer to what the converter expects of its family."""
    config = json.loads((folder / "config.json").read_bytes())
    family, size = config["model_type"], config.get("text_config", config)["vocab_size"]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if family.startswith("gemma4"):  # SentencePiece's kind, with no space before the text
        tokenizer = Tokenizer.from_str(tokenizer_json("sentencepiece"))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Replace(" ", "▁"), None
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    if family.startswith("gemma"):  # every row of the embedding has a token
        tokenizer.add_tokens([f"<unused{i}>" for i in range(size - tokenizer.get_vocab_size())])
    if family.startswith("glm"):
        tokenizer.add_special_tokens(GLM_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))


def run(program, *arguments):
    command = [LLAMA_CPP / "build/bin" / program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert result.returncode == 0, result.stderr[-2000:]


def quantise(file, target, kind, *flags):
    run("llama-quantize", "--allow-requantize", *flags, file, target, kind, 1)
    return target


def quantise_in_turn(file, target, types, *flags):
    """Gives the file's matrices the `types` in turn. Where a width does not fit a type,
    llama-quantize takes another."""
    tensors = read_header(file).tensors
    shapes = {name: tensors[name].shape for name in sorted(tensors) if tensors[name].shape[1:]}
    choices, importance = target.with_suffix(".types"), target.with_suffix(".imatrix")
    patterns = (name.replace(".", r"\.") for name in shapes)
    choices.write_text(" ".join(f"^{x}$={types[i % len(types)]}" for i, x in enumerate(patterns)))
    # IQ3_XXS needs an importance matrix. In this one, all inputs matter alike.
    with importance.open("wb") as out:
        out.write(struct.pack("<i", len(shapes)))
        for name, (*experts, _, inputs) in shapes.items():
            count = math.prod(experts) * inputs
            out.write(struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 1, count))
            out.write(np.ones(count, "<f4").tobytes())
    flags += "--tensor-type-file", choices, "--imatrix", importance
    return quantise(file, target, "Q8_0", *flags)


def logprobs(file, text, count):
    """The text's first `count` tokens, and the logprobs after each of the later half of them.

    The text must be more than twice that long. No logprob is more than 16 below its row's best.
    """
    context = count + 1
    flags = f"-c {context} -b {context} --chunks 1 -t 1 -fa off -ctk f32 -ctv f32 --no-warmup"
    with tempfile.NamedTemporaryFile(buffering=0) as data:
        inputs = "-m", file, "-p", text, *flags.split()
        run("llama-perplexity", *inputs, "--save-all-logits", data.name)
        _, _, size, _ = struct.unpack("<8s3i", data.read(20))
        tokens = np.fromfile(data, "<i4", context)
        row = [("step", "<f4"), ("lowest", "<f4"), ("steps", "<u2", size + size % 2)]
        rows = np.fromfile(data, row)
    offsets = rows["step"][:, None] * rows["steps"][:, :size]
    return tokens[:count].tolist(), rows["lowest"][:, None] + offsets
