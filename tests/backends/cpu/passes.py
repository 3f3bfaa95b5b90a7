"""Runs hand-made batches on the CPU backend."""

import numpy as np

from headway.backends.cpu import CpuBackend
from headway.backends.interface import BackendOptions, ForwardBatch
from headway.checkpoints import Checkpoint


def open_backend(model, variant=None, threads=None, **options):
    checkpoint = model if isinstance(model, Checkpoint) else Checkpoint.open(model)
    defaults = {
        "max_model_len": 1024,
        "max_num_seqs": 8,
        "kv_cache_memory": None,
        "num_tokens": checkpoint.spec.vocab_size,
    }
    return CpuBackend(
        checkpoint, BackendOptions(**defaults | options), variant=variant, threads=threads
    )


def batch(*parts, samples=None, scorings=None):
    """Each part is (tokens, start, pages)."""
    pages = np.zeros((len(parts), max(len(part[2]) for part in parts)), np.int32)
    for row, (_, _, own) in zip(pages, parts, strict=True):
        row[: len(own)] = own
    return ForwardBatch(
        tokens=np.concatenate([tokens for tokens, _, _ in parts]).astype(np.int32),
        starts=np.array([start for _, start, _ in parts], np.int32),
        counts=np.array([len(tokens) for tokens, _, _ in parts], np.int32),
        pages=pages,
        samples=samples or [()] * len(parts),
        scorings=scorings or [None] * len(parts),
    )


def run(backend, work):
    started = backend.begin(work)
    assert started.advance(None)
    return started.results()


def finish_with_logits(started, vocab_size):
    """Every row's logits, for a pass whose sequences all have a scoring."""
    assert started.advance(None)
    logits = np.empty((len(started.activations()), -(-vocab_size // 32) * 32), np.float32)
    started.model.kernels.logits(logits, started.activations())
    return logits[:, :vocab_size]
