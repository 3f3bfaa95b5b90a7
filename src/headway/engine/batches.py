"""Turns a step's chunks, and the pages and slots that they hold, into a backend's arrays."""

from collections.abc import Sequence

import numpy as np

from headway.backends.interface import ForwardBatch, Indices, SampleRequest, Scoring
from headway.scheduling.tokens.bounded_state import RecurrentStateManager, SlidingWindowManager
from headway.scheduling.tokens.kv_cache import KVCacheManager
from headway.scheduling.tokens.steps import ScheduledChunk


def forward_batch(
    cache: KVCacheManager,
    chunks: list[ScheduledChunk],
    samples: Sequence[Sequence[SampleRequest]],
    scorings: Sequence[Scoring | None],
) -> ForwardBatch:
    tokens: list[int] = []
    pages = np.zeros((len(chunks), max(len(c.sequence.pages) for c in chunks)), np.int32)
    for index, (sequence, start, rows, drafts) in enumerate(chunks):
        tokens += sequence.tokens[start : start + rows]
        tokens += drafts
        pages[index, : len(sequence.pages)] = sequence.pages
    starts = np.array([chunk.start for chunk in chunks], np.int32)
    counts = np.array([chunk.rows for chunk in chunks], np.int32)
    batch = ForwardBatch(np.array(tokens, np.int32), starts, counts, pages, samples, scorings)
    if cache.windows:
        batch.window_pages = _window_table(cache.windows, chunks, pages.shape[1])
    if cache.slots:
        batch.read_slots, batch.write_slots = _slot_tables(cache.slots, chunks)
    return batch


def _window_table(
    windows: SlidingWindowManager, chunks: list[ScheduledChunk], width: int
) -> Indices:
    table = np.zeros((len(chunks), width), np.int32)
    for row, (sequence, *_) in zip(table, chunks, strict=True):
        first, pages = windows.first_page(sequence.computed), windows.tables[sequence]
        row[first : first + len(pages)] = pages
    return table


def _slot_tables(
    slots: RecurrentStateManager, chunks: list[ScheduledChunk]
) -> tuple[Indices, Indices]:
    writes: list[int] = []
    for sequence, start, rows, _ in chunks:
        by_position = slots.writes(sequence, start + rows)
        writes += [by_position.get(start + row + 1, -1) for row in range(rows)]
    reads = [slots.tables[chunk.sequence][0] for chunk in chunks]
    return np.array(reads, np.int32), np.array(writes, np.int32)
