"""Penalties, masks and logprobs in plain torch, for the backends that have it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headway.backends.interface import SampleRequest
from headway.backends.sampling import LOWEST_LOGPROB, TokenLogprobs, adjustment, unpack

_LARGEST = torch.finfo(torch.float32).max / 2  # The difference of any two is then finite.


def adjust(logits: Tensor, requests: Sequence[SampleRequest]) -> Tensor:
    """A copy of the logits with each row's penalties and biases. At least one row must have some."""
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


def mask(logits: Tensor, requests: Sequence[SampleRequest]) -> Tensor:
    """A copy in which no forbidden token can be sampled. At least one row must have a mask."""
    rows = [row for row, request in enumerate(requests) if request.allowed]
    bits = np.stack([unpack(requests[row].allowed or b"", logits.shape[1]) for row in rows])
    forbidden = torch.zeros_like(logits, dtype=torch.bool)
    forbidden[rows] = torch.from_numpy(bits).to(logits.device, non_blocking=True) == 0
    return logits.masked_fill(forbidden & logits.isfinite(), -_LARGEST)


def read_logprobs(
    logits: Tensor, can_sample: Tensor, tokens: Sequence[int], counts: Sequence[int]
) -> list[TokenLogprobs]:
    """For each row, the logprob of its token and of the `count` likeliest that may be sampled."""
    logprobs = logits.log_softmax(dim=1).clamp_(min=LOWEST_LOGPROB)
    chosen = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0]
    best = logprobs.masked_fill_(can_sample == 0, -torch.inf).topk(max(counts))
    return [
        TokenLogprobs(token, logprob, tuple(zip(ids[:count], values[:count], strict=True)))
        for token, count, logprob, ids, values in zip(
            tokens,
            counts,
            chosen.tolist(),
            best.indices.tolist(),
            best.values.tolist(),
            strict=True,
        )
    ]
