"""Runs hand-made batches on the CPU backend."""

from dataclasses import replace

import numpy as np

from headway.backends.cpu import CpuBackend
from headway.backends.interface import BackendOptions, ForwardBatch
from headway.checkpoints import Checkpoint


class SlotNamingBackend(CpuBackend):
    """Names the state slots of a batch that has none, so that pages alone identify a sequence.

    The state after a token is found by the token's page and position, as its keys are. A batch may
    start wherever a recent one ended. Slots are reused from the least recently used on.
    """

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self._slots = {(None, slot): slot for slot in range(self.capacity.num_state_slots)}

    def begin(self, work):
        if self._slots and work.write_slots is None:
            starts = zip(work.pages, work.starts, strict=True)
            reads = [self._slot(pages, start, False) if start else 0 for pages, start in starts]
            ends = zip(work.pages, work.starts + work.counts, strict=True)
            writes = np.full(len(work.tokens), -1, np.int32)
            writes[work.counts.cumsum() - 1] = [self._slot(pages, end, True) for pages, end in ends]
            work = replace(work, read_slots=np.int32(reads), write_slots=writes)
        return super().begin(work)

    def _slot(self, pages, length, may_be_new):
        key = int(pages[(length - 1) // self.capacity.page_size]), int(length)
        old = next(iter(self._slots)) if may_be_new and key not in self._slots else key
        self._slots[key] = self._slots.pop(old)
        return self._slots[key]


def open_backend(model, variant=None, threads=None, **options):
    checkpoint = model if isinstance(model, Checkpoint) else Checkpoint.open(model)
    defaults = {
        "max_model_len": 1024,
        "max_num_seqs": 8,
        "kv_cache_memory": None,
        "num_tokens": checkpoint.spec.vocab_size,
    }
    return SlotNamingBackend(
        checkpoint, BackendOptions(**defaults | options, threads=threads), variant=variant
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
