"""Decides which sequences share a forward pass, and keeps their states from step to step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from headway.backends.transformers.cache import Feed, Store

FREE_PADDING = 4096
"""In tokens. Past this, a batch's padding may be no more than its sequences."""


@dataclass(slots=True)
class _Holder:
    state: Any = None


class Runner:
    """`batches` is whether decodes may share a pass, and `chunks` whether a pass may take several
    rows that follow earlier ones.

    Nobody says when a sequence has ended. Its state goes when another takes any of its pages, so
    the states never outgrow the memory that the pages stand for.
    """

    def __init__(self, store: Store, *, batches: bool, chunks: bool) -> None:
        self.store = store
        self.batches = batches
        self.chunks = chunks
        self._holders: dict[int, _Holder] = {}  # by page
        self._page_size = 0

    def allocate(self, num_pages: int, page_size: int) -> None:
        self.store.allocate(num_pages, page_size)
        self._holders, self._page_size = {}, page_size

    def groups(self, feeds: Iterable[Feed]) -> list[list[Feed]]:
        """The passes to make: decodes of like length together, and then each prompt."""
        decodes: list[Feed] = []
        prompts: list[Feed] = []
        for feed in feeds:
            joins = self.batches and feed.start and len(feed.tokens) == feed.wanted == 1
            (decodes if joins else prompts).append(feed)
        groups: list[list[Feed]] = []
        room = 0
        for feed in sorted(decodes, key=lambda feed: -feed.end):
            if not groups or (room := room + 2 * feed.end - groups[-1][0].end) < 0:
                groups.append([])
                room = FREE_PADDING + feed.end
            groups[-1].append(feed)
        return groups + [[feed] for feed in prompts]

    def run(self, group: Sequence[Feed]) -> Tensor:
        """Gives (feeds, wanted, vocab_size) logits, and leaves each feed with its next state."""
        for feed in group:
            if self.store.has_states and feed.start:
                feed.state = self._holders[feed.pages[0]].state
        if not self.chunks and group[0].start and len(group[0].tokens) > 1:
            return self._run_row_by_row(*group)
        logits, states = self.store.forward(group)
        for feed, state in zip(group, states, strict=True):
            feed.state = state
        return logits

    def commit(self, feeds: Iterable[Feed]) -> None:
        """Their step has ended."""
        for feed in feeds if self.store.has_states else ():
            holder = self._holders[feed.pages[0]] if feed.start else _Holder()
            written = feed.pages[feed.start // self._page_size : -(-feed.end // self._page_size)]
            for page in written.tolist():
                self._holders.get(page, holder).state = None
                self._holders[page] = holder
            holder.state = feed.state

    def _run_row_by_row(self, feed: Feed) -> Tensor:
        rows = []
        for index, token in enumerate(feed.tokens[:, None]):
            wanted = int(len(feed.tokens) - index <= feed.wanted)
            row = replace(feed, tokens=token, start=feed.start + index, wanted=wanted)
            logits, (feed.state,) = self.store.forward([row])
            rows.append(logits)
        return torch.cat(rows, dim=1)
