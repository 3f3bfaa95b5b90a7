"""What the backend asks of a way to keep the past of its sequences."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import cache_utils

from headway.backends.interface import Indices
from headway.backends.transformers.model import Model


@dataclass(slots=True, eq=False)
class Feed:
    """One sequence's rows in a step."""

    tokens: Indices  # (rows,)
    start: int
    pages: Indices
    """Its pages in order, perhaps with padding."""
    wanted: int
    """How many of its last rows need logits."""
    state: Any = None
    """What the store knows of the sequence beside its pages. None at position 0."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Footprint(NamedTuple):
    """In bytes, with the second copy of each state that a step holds until it ends."""

    per_token: int
    per_sequence: int


class Store(Protocol):
    footprint: Footprint
    has_states: bool
    """If not, pages hold all of a sequence's past, and so it can be truncated and shared."""

    def allocate(self, num_pages: int, page_size: int) -> None:
        """Forgets all that it held."""

    def forward(self, feeds: Sequence[Feed]) -> tuple[Tensor, list[Any]]:
        """Gives (feeds, wanted, vocab_size) logits and each feed's next state.

        The feeds are of one length. Their states are left as they were, so a pass that was given
        up, or whose step never ended, can be run again.
        """


_KNOWN_LAYERS = {
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
}


class Part(NamedTuple):
    """Names one tensor of a sequence's state."""

    layer: int
    is_convolution: bool
    number: int


def can_page(sample: Any) -> bool:
    """`sample` is the cache that the model made for itself in a pass over one sequence."""
    return type(sample) is cache_utils.DynamicCache and all(
        type(layer) in _KNOWN_LAYERS for layer in sample.layers
    )


class PagedStore:
    def __init__(self, model: Model, sample: Any) -> None:
        self._model = model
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
        self.footprint = Footprint(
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

    def forward(self, feeds: Sequence[Feed]) -> tuple[Tensor, list[Any]]:
        model = self._model
        ends = np.array([feed.end for feed in feeds])
        positions = np.arange(-ends.max(), 0) + ends[:, None]  # below zero in the padding
        is_padded = bool(self._pools and ends.min() < ends.max())
        mask = model.indices(positions >= 0) if is_padded else None
        # Padding repeats the first token. Unwritten memory could hold NaN, which no mask hides.
        page, offset = np.divmod(positions.clip(0), self._page_size)
        pages = np.stack([feed.pages[row] for feed, row in zip(feeds, page, strict=True)])
        slots = model.indices(pages.astype(np.int64) * self._page_size + offset)

        view = _View(model.config, self._pools, slots, rows=len(feeds[0].tokens))
        for part in feeds[0].state or ():
            write = view.update_conv_state if part.is_convolution else view.update_recurrent_state
            write(torch.cat([feed.state[part] for feed in feeds]), part.layer, part.number)
        tokens, starts = np.stack([feed.tokens for feed in feeds]), [feed.start for feed in feeds]
        logits, _ = model.forward(tokens, starts, feeds[0].wanted, cache=view, mask=mask)
        stacked = _read_states(view).items()
        # Cloned, or one sequence's state would keep those of its whole batch alive.
        return logits, [{p: x[i : i + 1].clone() for p, x in stacked} for i in range(len(feeds))]


def _read_states(filled: Any) -> dict[Part, Tensor]:
    return {
        Part(index, is_convolution, number): tensor
        for index, layer in enumerate(filled.layers)
        for is_convolution, name in ((True, "conv_states"), (False, "recurrent_states"))
        for number, tensor in getattr(layer, name, {}).items()
        if tensor is not None
    }


class _View(cache_utils.DynamicCache):
    """The cache of one pass. `slots` is (sequences, columns), and its last `rows` are new."""

    def __init__(
        self, config: Any, pools: Mapping[int, list[Tensor]], slots: Tensor, rows: int
    ) -> None:
        super().__init__(config=config)
        self._pools = pools
        self._past = past = slots.shape[1] - rows
        self._new_slots = slots[:, past:]
        self._slots_from = cache(lambda column: slots[:, column:].flatten())

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """All are (sequences, heads, tokens, size)."""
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


_SPAN = 16


class OwnCacheStore:
    """A sequence's state is whatever cache the model made for it."""

    has_states = True

    def __init__(self, model: Model) -> None:
        self._model = model
        short, long = (self._cache_bytes(tokens) for tokens in (_SPAN, 2 * _SPAN))
        self.footprint = Footprint(2 * (long - short) // _SPAN, 2 * max(0, 2 * short - long))

    def allocate(self, num_pages: int, page_size: int) -> None:
        pass

    def forward(self, feeds: Sequence[Feed]) -> tuple[Tensor, list[Any]]:
        (feed,) = feeds
        logits, cache = self._model.forward(
            feed.tokens[None], [feed.start], feed.wanted, cache=deepcopy(feed.state)
        )
        return logits, [cache]

    def _cache_bytes(self, tokens: int) -> int:
        _, cache = self._model.forward([[0] * tokens], [0], 1)
        copies: dict[int, Any] = {}  # a deep copy finds the tensors, wherever they are kept
        deepcopy(cache, copies)
        return sum(each.nbytes for each in copies.values() if isinstance(each, Tensor))


class NoCacheStore:
    """A sequence's state is its tokens, which all run again for each new one."""

    has_states = True
    footprint = Footprint(per_token=2 * np.int32().nbytes, per_sequence=0)

    def __init__(self, model: Model) -> None:
        self._model = model

    def allocate(self, num_pages: int, page_size: int) -> None:
        pass

    def forward(self, feeds: Sequence[Feed]) -> tuple[Tensor, list[Any]]:
        (feed,) = feeds
        tokens = np.concatenate([feed.state if feed.start else feed.tokens[:0], feed.tokens])
        if not feed.wanted:
            return torch.empty(1, 0, 0), [tokens]
        return self._model.forward(tokens[None], [0], feed.wanted, use_cache=False)[0], [tokens]
