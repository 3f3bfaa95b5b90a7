"""`python -m benchmarks.accuracy`: mean KL from the unquantised model, beside llama.cpp's.

The reference is llama.cpp's own output for the model in BF16, which its `llama-perplexity` writes
and compares with. Headway is scored in the same way: on the second half of each chunk of the text.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy.typing import NDArray

from benchmarks.install import llama_tool, quantised_file, unquantised_file
from benchmarks.locations import LLAMA_CPP, REPOSITORY
from headway.backends.cpu import CpuBackend, _kernels
from headway.backends.cpu.packing import round_up
from headway.backends.interface import BackendOptions, ForwardBatch, Scoring
from headway.checkpoints import Checkpoint

Floats = NDArray[np.float32]

CHUNK = 512
SCORED = slice(CHUNK // 2, CHUNK - 1)
LOWEST_LOGPROB = -16
"""llama.cpp leaves less likely tokens out of its sum."""
SOURCES = (
    "docs/guide/priorities.md",
    "src/headway/engine/core.py",
    "docs/reference/hardware.md",
    "src/headway/backends/cpu/csrc/pool.c",
)


def main(
    model: Annotated[
        str, typer.Option(help="A name on the hub.")
    ] = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    format: Annotated[str, typer.Option(help="As llama-quantize names it.")] = "Q4_K_M",
    variant: Annotated[list[str] | None, typer.Option(show_default="the best build")] = None,
    chunks: Annotated[int, typer.Option(min=2, help=f"Of {CHUNK} tokens.")] = 4,
    kv_cache_dtype: Annotated[str, typer.Option(help="int8 gives llama.cpp q8_0.")] = "auto",
    peer: Annotated[bool, typer.Option(help="Run llama.cpp on the file too.")] = True,
) -> None:
    """Measure how far Headway and llama.cpp are from the unquantised model, on the same file."""
    file, reference = quantised_file(model, format), _reference_file(model, chunks)
    print(f"{file.name}, mean KL over {chunks * len(range(CHUNK)[SCORED]):,} tokens")
    if peer:
        cache = ("-ctk", "q8_0", "-ctv", "q8_0") if kv_cache_dtype == "int8" else ()
        report = _perplexity(file, reference, "--kl-divergence", *cache)
        [mean] = re.findall(r"Mean +KLD: +(\S+)", report)
        print(f"  llama.cpp: {float(mean):.5f}")
    checkpoint = Checkpoint.open(file)
    options = BackendOptions(
        CHUNK, 1, None, checkpoint.spec.vocab_size, kv_cache_dtype=kv_cache_dtype
    )
    for name in variant or _kernels.variants()[:1]:
        print(f"  Headway, {name}: {_mean_kl(checkpoint, options, name, reference):.5f}")


def _reference_file(model: str, chunks: int) -> Path:
    """Written once. It holds its tokens, so it stays valid when the sources change."""
    reference = LLAMA_CPP / f"{Path(model).name}-{chunks}.logprobs"
    if not reference.exists():
        with unquantised_file(model) as whole, tempfile.TemporaryDirectory(dir=LLAMA_CPP) as folder:
            text, written = Path(folder, "text"), Path(folder, "logprobs")
            size = chunks * CHUNK * 4 // len(SOURCES)  # a token has under four characters
            text.write_text("\n".join((REPOSITORY / name).read_text()[:size] for name in SOURCES))
            _perplexity(whole, written, "--file", str(text), "--chunks", str(chunks), "--no-escape")
            written.rename(reference)
    return reference


def _perplexity(file: Path, reference: Path, *flags: str) -> str:
    command = [llama_tool("llama-perplexity"), "--model", file, "--kl-divergence-base", reference]
    sizes = "--ctx-size", str(CHUNK), "--batch-size", str(CHUNK)
    done = subprocess.run([*command, *sizes, *flags], capture_output=True, text=True, check=True)
    return done.stdout


def _read_reference(path: Path) -> Iterator[tuple[NDArray[np.int32], Floats]]:
    """Each chunk's tokens, and the logprobs after those that are scored."""
    with path.open("rb") as file:
        _, vocab_size, chunks = np.fromfile(file, np.int32, 3, offset=len("_logits_")).tolist()
        row = [("step", "f4"), ("lowest", "f4"), ("levels", "u2", round_up(vocab_size, 2))]
        for tokens in np.fromfile(file, np.int32, chunks * CHUNK).reshape(chunks, CHUNK):
            rows = np.fromfile(file, np.dtype(row), len(tokens[SCORED]))
            levels = rows["levels"][:, :vocab_size]
            yield tokens, levels * rows["step"][:, None] + rows["lowest"][:, None]


def _mean_kl(checkpoint: Checkpoint, options: BackendOptions, variant: str, file: Path) -> float:
    backend = CpuBackend(checkpoint, options, variant=variant)
    opening = checkpoint.tokenizer.encode("", add_special_tokens=True)
    divergences = []
    for tokens, expected in _read_reference(file):
        tokens[: len(opening)] = opening
        logprobs = _logprobs(backend, tokens, expected.shape[1])
        terms = np.exp(expected) * (expected - logprobs)
        divergences.append(terms.sum(axis=1, where=expected > LOWEST_LOGPROB))
    return float(np.mean(divergences))


def _logprobs(backend: CpuBackend, tokens: NDArray[np.int32], vocab_size: int) -> Floats:
    pages = np.arange(CHUNK // backend.capacity.page_size, dtype=np.int32)[None]
    starts, counts = np.array([[0], [CHUNK]], np.int32)
    step = backend.begin(ForwardBatch(tokens, starts, counts, pages, [()], [Scoring((), 0)]))
    step.advance(None)
    hidden = step.activations()[SCORED]
    padded = np.empty((len(hidden), round_up(vocab_size, _kernels.PANEL)), np.float32)
    step.model.kernels.logits(padded, hidden)
    logits = padded[:, :vocab_size]
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits


if __name__ == "__main__":
    typer.run(main)
