"""Decides which sequences share a forward pass, and keeps their states from step to step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from headway.backends.transformers.cache import SequenceCache, SequenceInput

PADDING_ALLOWANCE = 4096
"""How many more tokens of padding than of real context a batch of decodes may hold."""


@dataclass(slots=True)
class _SavedState:
    state: Any = None


@dataclass
class ModelRunner:
    """Runs a step's sequences as forward passes over a `SequenceCache`.

    `can_batch` is whether decodes may share a pass. `can_chunk` is whether a pass may take several
    rows that follow earlier ones.

    The backend is not told when a sequence ends. A state is dropped when another sequence writes
    to any of its pages, so states never use more memory than their pages were charged for.
    """

    cache: SequenceCache
    can_batch: bool
    can_chunk: bool

    def allocate(self, num_pages: int, page_size: int) -> None:
        self.cache.allocate(num_pages, page_size)
        self._saved: dict[int, _SavedState] = {}  # by page; a sequence's pages share one
        self._page_size = page_size

    def groups(self, inputs: Iterable[SequenceInput]) -> list[list[SequenceInput]]:
        """The passes to make: decodes of similar length together, and then each prompt."""
        decodes: list[SequenceInput] = []
        prompts: list[SequenceInput] = []
        for seq in inputs:
            joins = self.can_batch and seq.start and len(seq.tokens) == seq.num_logits == 1
            (decodes if joins else prompts).append(seq)
        groups: list[list[SequenceInput]] = []
        room = 0
        for seq in sorted(decodes, key=lambda seq: -seq.end):
            if not groups or (room := room + 2 * seq.end - groups[-1][0].end) < 0:
                groups.append([])
                room = PADDING_ALLOWANCE + seq.end
            groups[-1].append(seq)
        return groups + [[seq] for seq in prompts]

    def run(self, group: Sequence[SequenceInput]) -> Tensor:
        """Returns (inputs, num_logits, vocab_size) logits, and sets each input's next state."""
        for seq in group:
            if self.cache.has_states and seq.start:
                seq.state = self._saved[seq.pages[0]].state
        if not self.can_chunk and group[0].start and len(group[0].tokens) > 1:
            return self._run_row_by_row(*group)
        logits, states = self.cache.forward(group)
        for seq, state in zip(group, states, strict=True):
            seq.state = state
        return logits

    def commit(self, inputs: Iterable[SequenceInput]) -> None:
        """Makes each input's new state the one that its next step starts from."""
        for seq in inputs if self.cache.has_states else ():
            saved = self._saved[seq.pages[0]] if seq.start else _SavedState()
            written = seq.pages[seq.start // self._page_size : -(-seq.end // self._page_size)]
            for page in written.tolist():
                self._saved.get(page, saved).state = None
                self._saved[page] = saved
            saved.state = seq.state

    def _run_row_by_row(self, seq: SequenceInput) -> Tensor:
        rows = []
        for index, token in enumerate(seq.tokens[:, None]):
            num_logits = int(len(seq.tokens) - index <= seq.num_logits)
            row = replace(seq, tokens=token, start=seq.start + index, num_logits=num_logits)
            logits, (seq.state,) = self.cache.forward([row])
            rows.append(logits)
        return torch.cat(rows, dim=1)
