"""Batches that take every path once, so that no request is the first to do so.

CUDA uploads a graph, and loads each of torch's kernels, only when it is first used.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from triton import cdiv

from headway.backends.interface import ForwardBatch, SampleRequest, Scoring
from headway.backends.sampling import Sampling
from headway.backends.torch.buckets import Bucket
from headway.backends.torch.kernels.step import PAGE_SIZE


def warmup_batches(
    buckets: Sequence[Bucket], max_model_len: int, width: int | None
) -> Iterator[ForwardBatch]:
    """They write only to page 0, which no sequence holds yet.

    `width` is that of the activations, for a backend that takes them in place of tokens.
    """
    draw = SampleRequest(Sampling(seed=0, logit_bias={0: 1.0}), [0], prompt_len=1, logprobs=5)
    for bucket in buckets:
        count = min(bucket.rows // bucket.sequences, max_model_len)
        rows = bucket.sequences * count
        yield ForwardBatch(
            tokens=np.zeros(rows, np.int32),
            starts=np.zeros(bucket.sequences, np.int32),
            counts=np.full(bucket.sequences, count, np.int32),
            pages=np.zeros((bucket.sequences, cdiv(count, PAGE_SIZE)), np.int32),
            draws=[draw] * bucket.sequences,
            scorings=[Scoring([0], logprobs=5), *[None] * (bucket.sequences - 1)],
            hidden=None if width is None else np.zeros((rows, width), np.float32),
        )
