"""Penalties, grammar masks and logprobs in plain torch, for the GPU and transformers backends."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headway.backends.interface import BackendOptions, SampleRequest
from headway.backends.sampling import LOWEST_LOGPROB, TokenLogprobs, adjustment, unpack

_LARGEST = torch.finfo(torch.float32).max / 2  # The difference of any two is then finite.


class Candidates:
    """The ids that may be sampled or listed. A model may have rows that are no token."""

    def __init__(self, options: BackendOptions, vocab_size: int, device: torch.device) -> None:
        mask = np.arange(vocab_size) < options.num_tokens
        mask[[token for token in options.unused_tokens if token < vocab_size]] = False
        self._count = int(mask.sum())
        self.mask = torch.tensor(mask, dtype=torch.int8, device=device)

    def logprobs(
        self, logits: Tensor, tokens: Sequence[int], counts: Sequence[int]
    ) -> list[TokenLogprobs]:
        """For each row, the logprob of its token and of its `count` likeliest candidates."""
        logprobs = logits.log_softmax(dim=1).clamp_(min=LOWEST_LOGPROB)
        chosen = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0]
        best = logprobs.masked_fill_(self.mask == 0, -torch.inf).topk(min(max(counts), self._count))
        columns = tokens, counts, chosen.tolist(), best.indices.tolist(), best.values.tolist()
        return [
            TokenLogprobs(token, logprob, tuple(zip(ids[:count], values[:count], strict=True)))
            for token, count, logprob, ids, values in zip(*columns, strict=True)
        ]


def adjust(logits: Tensor, requests: Sequence[SampleRequest]) -> Tensor:
    """Applies each row's penalties, biases and grammar mask. `logits` is left as it was."""
    if any(request.sampling.adjusts_logits for request in requests):
        logits = _penalise(logits, requests)
    if any(request.allowed for request in requests):
        logits = _mask(logits, requests)
    return logits


def _penalise(logits: Tensor, requests: Sequence[SampleRequest]) -> Tensor:
    changes = {
        row: adjustment(request.sampling, request.history, request.prompt_len)
        for row, request in enumerate(requests)
        if request.sampling.adjusts_logits
    }
    indices, penalties, offsets = (
        torch.from_numpy(np.concatenate(arrays)).to(logits.device, non_blocking=True)
        for arrays in (
            [row * logits.shape[1] + change.ids for row, change in changes.items()],
            [change.penalties for change in changes.values()],
            [change.offsets for change in changes.values()],
        )
    )
    old = logits.take(indices)
    new = torch.where(old > 0, old / penalties, old * penalties) + offsets
    # Only the model may make a logit infinite, and the sampler must then still see it.
    new = torch.where(old.isfinite(), new.clamp(-_LARGEST, _LARGEST), old)
    return logits.put(indices, new)


def _mask(logits: Tensor, requests: Sequence[SampleRequest]) -> Tensor:
    rows = [row for row, request in enumerate(requests) if request.allowed]
    bits = np.stack([unpack(requests[row].allowed or b"", logits.shape[1]) for row in rows])
    forbidden = torch.zeros_like(logits, dtype=torch.bool)
    forbidden[rows] = torch.from_numpy(bits).to(logits.device, non_blocking=True) == 0
    return logits.masked_fill(forbidden & logits.isfinite(), -_LARGEST)
