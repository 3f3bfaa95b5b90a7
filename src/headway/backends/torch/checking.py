"""Compares a short pass on the kernels with plain torch, before a model serves."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headway.backends.interface import ForwardBatch, SampleRequest, SequenceResult
from headway.backends.sampling import Sampling
from headway.backends.torch.kernels.step import PAGE_SIZE
from headway.backends.torch.plain import PlainDecoder
from headway.backends.torch.weights import Weights
from headway.checkpoints.architecture import ModelConfig
from headway.exceptions import EngineError, HeadwayError

CHECK_TOKENS = PAGE_SIZE + 3
"""Enough to read from a second page."""
_ROUNDING_FACTOR = 4
_MIN_TOLERANCE = 0.005
_TOP_K = 5


class KernelError(EngineError):
    """The kernels cannot be used on this device, though plain torch may work there."""


@contextmanager
def as_kernel_error() -> Iterator[None]:
    """Around the first launches, which compile."""
    try:
        yield
    except (HeadwayError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Triton, the C compiler and the driver each raise their own
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise KernelError(f"the GPU kernels failed to compile or run ({cause:.200})") from error


class Reference(NamedTuple):
    """Rows that plain torch has computed twice.

    How far rounding takes a model depends on its weights, so the tolerance is measured.
    """

    exact: Tensor  # in float32
    rounded: Tensor  # in the model's type

    def require(self, found: Tensor, what: str, rows: slice = slice(None)) -> None:
        """Raises `KernelError`, unless the weights make even plain torch's rows not finite."""
        tolerance = _ROUNDING_FACTOR * _error(self.rounded, self.exact) + _MIN_TOLERANCE
        error = _error(found, self.exact[rows])
        if np.isfinite(tolerance) and not error <= tolerance:
            raise KernelError(
                f"the GPU kernels disagree with plain torch (their {what} are off by "
                f"{100 * error:.3g}%, and rounding explains {100 * tolerance:.3g}%)"
            )


class DecoderCheck:
    """One random sequence, and what a decoder's layers should make of it.

    It starts from tokens, or from `hidden` if the weights have no embedding.
    """

    def __init__(self, config: ModelConfig, weights: Weights, most_tokens: int) -> None:
        rng, length = np.random.default_rng(0), min(CHECK_TOKENS, most_tokens)
        self._tokens = rng.integers(config.vocab_size, size=length, dtype=np.int32)
        self._hidden = None
        if weights.embedding is None:
            self._hidden = rng.standard_normal((length, config.hidden_size), np.float32)
            first = torch.tensor(self._hidden, device=weights.layers[0].qkv.device)
        else:
            first = weights.embedding[self._tokens.tolist()].float() * config.embedding_scale
        self.num_pages = -(-length // PAGE_SIZE)
        """It writes to the first pages of the cache."""

        states, logits = [], []
        for plain in (PlainDecoder(config, torch.float32), PlainDecoder(config, weights.dtype)):
            x = first
            for layer in weights.layers:
                x = plain.run_layer(layer, x, [length])
            states.append(x)
            if weights.head is not None:
                logits.append(plain.project(plain.norm(x, weights.final_norm), weights.head))
        self.states = Reference(*states)
        self._logits = Reference(*logits) if logits else None

    def steps(self, most_rows: int) -> Iterator[tuple[slice, ForwardBatch]]:
        """A prefill in chunks, whose draws are sampled, and then a greedy decode."""
        last = len(self._tokens) - 1
        pages = np.arange(self.num_pages, dtype=np.int32)[None, ::-1]
        for start, stop in pairwise([*range(0, last, most_rows), last, last + 1]):
            rows, history = slice(start, stop), self._tokens[:stop].tolist()
            sampling = Sampling(seed=0, temperature=float(start < last), top_k=_TOP_K)
            draws = [
                SampleRequest(sampling, history, stop, logprobs=_TOP_K) if self._logits else None
            ]
            starts, counts = np.array([[start], [stop - start]], np.int32)
            hidden = None if self._hidden is None else self._hidden[rows]
            yield (
                rows,
                ForwardBatch(self._tokens[rows], starts, counts, pages, draws, [None], hidden),
            )

    def require_draw(self, logits: Tensor, result: SequenceResult, rows: slice) -> None:
        """`logits` are those of the last of `rows`."""
        assert self._logits
        self._logits.require(logits, "logits", slice(rows.stop - 1, rows.stop))
        if logits.isfinite().all():
            is_greedy, drawn = rows.stop == len(self._tokens), result.logprobs
            if not drawn or drawn.logprob < drawn.top[0 if is_greedy else -1][1]:
                raise KernelError("the GPU kernels disagree with plain torch (on the token drawn)")


def _error(found: Tensor, exact: Tensor) -> float:
    """Of the worst row, as a share of its length."""
    distances, lengths = (rows.square().sum(1).sqrt() for rows in (found.float() - exact, exact))
    return float((distances / lengths.clamp(min=1e-20)).max())
