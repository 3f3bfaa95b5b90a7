"""Compares a short pass on the kernels with plain torch, before a model serves."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headway.backends.interface import ForwardBatch, SampleRequest, SequenceOutput
from headway.backends.sampling import Sampling
from headway.backends.torch.blocks import KernelError
from headway.backends.torch.kernels.step import PAGE_SIZE
from headway.backends.torch.plain import PlainModel
from headway.backends.torch.weights import DeviceModel
from headway.exceptions import HeadwayError

_CHECK_TOKENS = PAGE_SIZE + 3
"""Enough to read from a second page."""
_ROUNDING_FACTOR = 4
_MIN_TOLERANCE = 0.005
_TOP_K = 5


@contextmanager
def as_kernel_error() -> Iterator[None]:
    """Turns a failure of the first launches, which compile the kernels, into a `KernelError`."""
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

    def compare(self, found: Tensor, what: str, rows: slice = slice(None)) -> None:
        """Raises `KernelError` if `found` differs, unless plain torch's rows are not finite."""
        tolerance = _ROUNDING_FACTOR * _error(self.rounded, self.exact) + _MIN_TOLERANCE
        error = _error(found, self.exact[rows])
        if np.isfinite(tolerance) and not error <= tolerance:
            raise KernelError(
                f"the GPU kernels disagree with plain torch (their {what} are off by "
                f"{100 * error:.3g}%, and rounding explains {100 * tolerance:.3g}%)"
            )


class DecoderCheck:
    """One random sequence, and the hidden states and logits that plain torch computes for it.

    The sequence is tokens, or hidden states if the model has no embedding.
    """

    def __init__(self, model: DeviceModel, max_tokens: int) -> None:
        rng, length = np.random.default_rng(0), min(_CHECK_TOKENS, max_tokens)
        self._tokens = tokens = rng.integers(model.spec.vocab_size, size=length, dtype=np.int32)
        self._num_pages = -(-length // PAGE_SIZE)
        self._hidden = None
        exact, rounded = PlainModel(model, torch.float32), PlainModel(model, model.dtype)
        if model.embedding:
            first = exact.embed(tokens, np.zeros_like(tokens), np.array([length], np.int32))
        else:
            self._hidden = rng.standard_normal((length, model.spec.hidden_size), np.float32)
            first = torch.tensor(self._hidden, device=model.layers[0].ffn["down.weight"].device)

        states, logits = [], []
        for plain in (exact, rounded):
            x = first
            for layer in model.layers:
                x = plain.run_layer(layer, partial(plain.attend, [length]), x)
            states.append(x)
            if model.head:
                logits.append(plain.logits(x))
        self.states = Reference(*states)
        self._logits = Reference(*logits) if logits else None

    def clear(self, caches: Iterable[Tensor]) -> None:
        """Zeroes the pages that the sequence uses, or an earlier bucket's values could pass."""
        for cache in caches:
            cache[:, : self._num_pages] = 0

    def steps(self, max_rows: int) -> Iterator[tuple[slice, ForwardBatch]]:
        """A prefill in chunks, each followed by a random sample, and then a greedy decode."""
        last = len(self._tokens) - 1
        pages = np.arange(self._num_pages, dtype=np.int32)[None, ::-1]
        for start, stop in pairwise([*range(0, last, max_rows), last, last + 1]):
            rows, history = slice(start, stop), self._tokens[:stop].tolist()
            sampling = Sampling(seed=0, temperature=float(start < last), top_k=_TOP_K)
            samples = [[SampleRequest(sampling, history, stop, _TOP_K)] if self._logits else []]
            starts, counts = np.array([[start], [stop - start]], np.int32)
            hidden = None if self._hidden is None else self._hidden[rows]
            batch = ForwardBatch(self._tokens[rows], starts, counts, pages, samples, [None], hidden)
            yield rows, batch

    def compare_sample(self, logits: Tensor, output: SequenceOutput, rows: slice) -> None:
        """`logits` are those of the last of `rows`."""
        assert self._logits
        self._logits.compare(logits, "logits", slice(rows.stop - 1, rows.stop))
        lowest_rank = 0 if rows.stop == len(self._tokens) else -1
        is_likely = any(each.logprob >= each.top[lowest_rank][1] for each in output.logprobs)
        if logits.isfinite().all() and not is_likely:
            raise KernelError("the GPU kernels disagree with plain torch (on the token drawn)")


def _error(found: Tensor, exact: Tensor) -> float:
    """The largest relative error of any row."""
    distances, lengths = (rows.square().sum(1).sqrt() for rows in (found.float() - exact, exact))
    return float((distances / lengths.clamp(min=1e-20)).max())
