"""Three ways to keep what a model has computed for a sequence's earlier tokens.

`PagedCache` is the fastest. The other two serve models that cannot use it, a sequence at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import cache_utils

from headway.backends.interface import Indices
from headway.backends.transformers.model import TransformersModel

_KNOWN_LAYERS = {
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
}


@dataclass(slots=True, eq=False)
class SequenceInput:
    """One sequence's rows in a step."""

    tokens: Indices  # (rows,)
    start: int
    pages: Indices
    """The page table, perhaps padded."""
    num_logits: int
    """How many of the last rows need logits."""
    state: Any = None
    """What the cache keeps for the sequence outside its pages. None at position 0."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class CacheFootprint(NamedTuple):
    """In bytes. States count twice, because a step keeps the old one until it commits."""

    per_token: int
    per_sequence: int


class SequenceCache(ABC):
    footprint: CacheFootprint
    has_states = True
    """If False, pages hold all of a sequence's past, which can then be truncated and shared."""

    def __init__(self, model: TransformersModel) -> None:
        self.model = model

    def allocate(self, num_pages: int, page_size: int) -> None:  # noqa: B027 - few have pages
        """Discards what the cache held."""

    @abstractmethod
    def forward(self, inputs: Sequence[SequenceInput]) -> tuple[Tensor, list[Any]]:
        """Returns (inputs, num_logits, vocab_size) logits, and each input's next state.

        All inputs have the same number of rows. Their states are not changed, so a pass can run
        again if it was interrupted or its step never committed.
        """


def can_page(sample: Any) -> bool:
    """`sample` is the cache that the model made for itself in a pass over one sequence."""
    return type(sample) is cache_utils.DynamicCache and all(
        type(layer) in _KNOWN_LAYERS for layer in sample.layers
    )


class PagedCache(SequenceCache):
    """Keys and values in the scheduler's pages, for a model that uses transformers' usual cache.

    A pass sees each layer's keys as a batch that is padded on the left, as `generate` would make
    it. Recurrent layers have a state for each sequence in place of keys, and a pass stacks them.
    """

    def __init__(self, model: TransformersModel, sample: Any) -> None:
        super().__init__(model)
        # (heads, size) of one token's key and value, by layer
        self._examples = {
            index: (layer.keys[0, :, 0], layer.values[0, :, 0])
            for index, layer in enumerate(sample.layers)
            if getattr(layer, "keys", None) is not None
        }
        self._pools: dict[int, list[Tensor]] = {}  # (slots, heads, size), in the same order
        self._page_size = 0
        state = _read_states(sample)
        self.has_states = bool(state)
        self.footprint = CacheFootprint(
            sum(tensor.nbytes for pair in self._examples.values() for tensor in pair),
            2 * sum(tensor.nbytes for tensor in state.values()),
        )

    def allocate(self, num_pages: int, page_size: int) -> None:
        # On a CPU, memory is taken only as it is written.
        self._page_size = page_size
        self._pools = {
            index: [tensor.new_empty(num_pages * page_size, *tensor.shape) for tensor in pair]
            for index, pair in self._examples.items()
        }

    def forward(self, inputs: Sequence[SequenceInput]) -> tuple[Tensor, list[Any]]:
        model = self.model
        ends = np.array([seq.end for seq in inputs])
        positions = np.arange(-ends.max(), 0) + ends[:, None]  # below zero in the padding
        is_padded = bool(self._pools and ends.min() < ends.max())
        mask = model.indices(positions >= 0) if is_padded else None
        # Padding repeats the first token. Unwritten memory could hold NaN, which no mask hides.
        page, offset = np.divmod(positions.clip(0), self._page_size)
        pages = np.stack([seq.pages[row] for seq, row in zip(inputs, page, strict=True)])
        slots = model.indices(pages.astype(np.int64) * self._page_size + offset)

        view = _CacheView(model.config, self._pools, slots, rows=len(inputs[0].tokens))
        for key in inputs[0].state or ():
            write = view.update_conv_state if key.is_convolution else view.update_recurrent_state
            write(torch.cat([seq.state[key] for seq in inputs]), key.layer, key.number)
        tokens, starts = np.stack([seq.tokens for seq in inputs]), [seq.start for seq in inputs]
        logits, _ = model.forward(tokens, starts, inputs[0].num_logits, cache=view, mask=mask)
        stacked = _read_states(view).items()
        # Cloned, or one sequence's state would keep those of its whole batch alive.
        return logits, [{k: x[i : i + 1].clone() for k, x in stacked} for i in range(len(inputs))]


class StateKey(NamedTuple):
    """Names one tensor of a sequence's recurrent state."""

    layer: int
    is_convolution: bool
    number: int


def _read_states(filled: Any) -> dict[StateKey, Tensor]:
    return {
        StateKey(index, is_convolution, number): tensor
        for index, layer in enumerate(filled.layers)
        for is_convolution, name in ((True, "conv_states"), (False, "recurrent_states"))
        for number, tensor in getattr(layer, name, {}).items()
        if tensor is not None
    }


class _CacheView(cache_utils.DynamicCache):
    """The pages as one pass sees them. `slots` is (sequences, columns); the last `rows` are new."""

    def __init__(
        self, config: Any, pools: Mapping[int, list[Tensor]], slots: Tensor, rows: int
    ) -> None:
        super().__init__(config=config)
        self._pools = pools
        self._past = past = slots.shape[1] - rows
        self._new_slots = slots[:, past:]
        self._slots_from = lru_cache(lambda column: slots[:, column:].flatten())

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Arguments and results are (sequences, heads, tokens, size)."""
        visible, gathered = self._slots_from(self._first_visible(layer_idx)), []
        for pool, new in zip(self._pools[layer_idx], (key_states, value_states), strict=True):
            pool[self._new_slots] = new.transpose(1, 2)
            every = pool.index_select(0, visible).view(len(new), -1, *pool.shape[1:])
            gathered.append(every.transpose(1, 2))
        return gathered[0], gathered[1]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        first = self._first_visible(layer_idx)
        return self._past + query_length - first, first

    def _first_visible(self, layer: int) -> int:
        window = getattr(self.layers[layer], "sliding_window", None)
        return max(0, self._past - window + 1) if window else 0


class NativeCache(SequenceCache):
    """A sequence's state is whatever cache the model made for it."""

    def __init__(self, model: TransformersModel) -> None:
        super().__init__(model)
        short, long = self._cache_bytes(tokens=16), self._cache_bytes(tokens=32)
        self.footprint = CacheFootprint(2 * (long - short) // 16, 2 * max(0, 2 * short - long))

    def forward(self, inputs: Sequence[SequenceInput]) -> tuple[Tensor, list[Any]]:
        (seq,) = inputs
        logits, cache = self.model.forward(
            seq.tokens[None], [seq.start], seq.num_logits, cache=deepcopy(seq.state)
        )
        return logits, [cache]

    def _cache_bytes(self, tokens: int) -> int:
        _, cache = self.model.forward([[0] * tokens], [0], 1)
        copies: dict[int, Any] = {}  # a deep copy finds the tensors, wherever they are kept
        deepcopy(cache, copies)
        return sum(each.nbytes for each in copies.values() if isinstance(each, Tensor))


class NoCache(SequenceCache):
    """A sequence's state is its tokens, which all run again for each new one."""

    footprint = CacheFootprint(per_token=2 * np.int32().nbytes, per_sequence=0)

    def forward(self, inputs: Sequence[SequenceInput]) -> tuple[Tensor, list[Any]]:
        (seq,) = inputs
        tokens = np.concatenate([seq.state if seq.start else seq.tokens[:0], seq.tokens])
        if not seq.num_logits:
            return torch.empty(1, 0, 0), [tokens]
        return self.model.forward(tokens[None], [0], seq.num_logits, use_cache=False)[0], [tokens]
