"""Calls a model of transformers: which sequences share a pass, and their state between steps."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from headway.backends.interface import Pause, is_due
from headway.backends.transformers.cache import SequenceCache, SequenceInput

_CACHE_NAMES = ("past_key_values", "cache_params", "state")
PADDING_ALLOWANCE = 4096
"""How many more tokens of padding than of real context a batch of decodes may hold."""


class ForwardInterrupted(Exception):
    """More urgent work arrived, and the forward pass was abandoned between two layers."""


class TransformersModel:
    """Wraps a model's module, and passes it only the arguments that its `forward` accepts."""

    def __init__(self, module: Any, vocab_size: int) -> None:
        self.config = module.config.get_text_config(decoder=True)
        self.device: torch.device = module.device
        self.dtype: torch.dtype = module.dtype
        self.pause: Pause | None = None
        """Checked before each layer."""
        self._module = module
        self._vocab_size = vocab_size
        self._accepted = inspect.signature(module.forward).parameters.keys()
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepted), None)
        for stack in module.modules():
            if isinstance(stack, nn.ModuleList):
                for layer in stack.children():
                    layer.register_forward_pre_hook(self._check_pause)

    def forward(
        self,
        tokens: Any,
        starts: Any,
        num_logits: int,
        *,
        cache: Any = None,
        use_cache: bool = True,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """Runs (sequences, rows) `tokens`, which begin at the positions `starts`.

        Returns the (sequences, num_logits, vocab_size) logits of the last rows, and the cache.
        Raises `ForwardInterrupted` when the pause is due.
        """
        self._check_pause()
        ids = self.indices(tokens)
        rows = torch.arange(ids.shape[1], device=self.device)
        offered = {
            "position_ids": self.indices(starts)[:, None] + rows,
            "attention_mask": mask,
            "logits_to_keep": max(num_logits, 1),
            "use_cache": use_cache,
            self._cache_name: cache,
        }
        given = {name: offered[name] for name in self._accepted if name in offered}
        output = self._module(input_ids=ids, return_dict=True, **given)
        logits = output.logits[:, output.logits.shape[1] - num_logits :].float()
        if missing := self._vocab_size - logits.shape[-1]:
            logits = nn.functional.pad(logits, (0, missing), value=torch.finfo(torch.float16).min)
        return logits, output.get(self._cache_name)

    def indices(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self.device)

    def _check_pause(self, *_: object) -> None:
        if is_due(self.pause):
            raise ForwardInterrupted


@dataclass(slots=True)
class _SequenceState:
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
        self._saved: dict[int, _SequenceState] = {}  # by page; a sequence's pages share one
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
            saved = self._saved[seq.pages[0]] if seq.start else _SequenceState()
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
