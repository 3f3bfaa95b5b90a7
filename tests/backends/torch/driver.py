"""Drives a backend as an engine would, one batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from headway.backends.interface import (
    BackendOptions,
    ForwardBatch,
    SampleRequest,
    Scoring,
    SequenceOutput,
)
from headway.backends.sampling import TokenLogprobs
from headway.backends.torch import TorchBackend
from headway.checkpoints import Checkpoint
from tests.tiny import NUM_TOKENS

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@dataclass
class Chunk:
    """One sequence's part of a batch: `tokens[start:end]`."""

    tokens: Sequence[int]
    pages: Sequence[int]
    start: int = 0
    end: int | None = None
    samples: Sequence[SampleRequest] = ()
    scoring: Scoring | None = None
    window_pages: Sequence[int] | None = None

    @property
    def rows(self) -> Sequence[int]:
        return self.tokens[self.start : self.end]


def open_backend(folder: Path, device: str, layers: range | None = None, **options) -> TorchBackend:
    """Every page starts out as NaN, so any test fails that reads a slot it did not write."""
    defaults = {"max_model_len": 256, "max_num_seqs": 4, "kv_cache_memory": None}
    checkpoint = Checkpoint.open(folder, layers)
    options = {"num_tokens": checkpoint.spec.vocab_size, **defaults, **options}
    backend = TorchBackend(checkpoint, BackendOptions(**options), device)
    fill_with_nan(backend)
    return backend


def fill_with_nan(backend) -> None:
    for cache in backend.caches:
        cache.fill_(float("nan"))


def random_tokens(count: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(NUM_TOKENS, size=count).tolist()


def batch_of(*chunks: Chunk) -> ForwardBatch:
    width = max(len(chunk.pages) for chunk in chunks)

    def padded(tables):
        return np.array([[*pages, *[0] * (width - len(pages))] for pages in tables], np.int32)

    return ForwardBatch(
        np.array([token for chunk in chunks for token in chunk.rows], np.int32),
        np.array([chunk.start for chunk in chunks], np.int32),
        np.array([len(chunk.rows) for chunk in chunks], np.int32),
        padded(chunk.pages for chunk in chunks),
        [chunk.samples for chunk in chunks],
        [chunk.scoring for chunk in chunks],
        window_pages=padded(chunk.window_pages or chunk.pages for chunk in chunks),
    )


def run(backend: TorchBackend, *chunks: Chunk) -> list[SequenceOutput]:
    step = backend.begin(batch_of(*chunks))
    assert step.advance(None)
    return step.results()


def distributions(backend: TorchBackend, *chunks: Chunk) -> list[np.ndarray]:
    """For each chunk, the logprobs of the whole vocabulary after each of its rows."""
    for chunk in chunks:
        chunk.scoring = Scoring([0] * len(chunk.rows), logprobs=10**6)
    results = run(backend, *chunks)
    assert all(result.finite for result in results)
    return [np.array([by_id(entry) for entry in result.scores]) for result in results]


def by_id(entry: TokenLogprobs) -> list[float]:
    return [logprob for _, logprob in sorted(entry.top)]
