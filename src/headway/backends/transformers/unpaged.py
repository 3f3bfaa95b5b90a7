"""For models whose past cannot go in pages. They run one sequence at a time."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headway.backends.transformers.model import Model
from headway.backends.transformers.store import Feed, Footprint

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
