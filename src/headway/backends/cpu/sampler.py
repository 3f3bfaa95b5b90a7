"""Turns the last layer's rows into tokens and logprobs."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu._kernels import Decoder
from headway.backends.interface import (
    BackendOptions,
    ForwardBatch,
    Indices,
    SampleRequest,
    SequenceResult,
)
from headway.backends.sampling import LOWEST_LOGPROB, TokenLogprobs, adjustment, uniform

Floats = NDArray[np.float32]

LOGITS_BYTES = 16 << 20
"""Logits are made a block of rows at a time, so that scoring a long prompt takes no more."""


def rows_to_read(batch: ForwardBatch) -> Indices:
    """How many of each sequence's last rows are needed: all to score it, one to draw from it."""
    wanted = zip(batch.counts.tolist(), batch.draws, batch.scorings, strict=True)
    return np.array([n if scoring else draw is not None for n, draw, scoring in wanted], np.int32)


def _masks(draws: Sequence[SampleRequest], width: int) -> NDArray[np.uint32] | None:
    if not any(draw.allowed for draw in draws):
        return None
    rows = [(draw.allowed or b"")[: width // 8].ljust(width // 8, b"\xff") for draw in draws]
    return np.frombuffer(b"".join(rows), np.uint32).reshape(len(draws), -1)


class CpuSampler:
    def __init__(
        self, decoder: Decoder, options: BackendOptions, *, vocab_size: int, width: int
    ) -> None:
        self._decoder = decoder
        self._vocab_size = vocab_size
        self._num_tokens = min(options.num_tokens, vocab_size)
        self._unused = np.array([t for t in options.unused_tokens if t < vocab_size], np.intp)
        self._logits = np.empty((min(max(LOGITS_BYTES // (4 * width), 8), 128), width), np.float32)

    def read(self, batch: ForwardBatch, hidden: Floats) -> list[SequenceResult]:
        """`hidden` starts with the rows that `rows_to_read` named."""
        results = [SequenceResult() for _ in batch.draws]
        draws: list[tuple[int, SampleRequest, SequenceResult]] = []
        row = 0
        for count, draw, scoring, result in zip(
            rows_to_read(batch).tolist(), batch.draws, batch.scorings, results, strict=True
        ):
            if scoring:
                rows = hidden[row : row + len(scoring.targets)]
                self._score(rows, scoring.targets, scoring.logprobs, result)
            row += count
            if draw:
                draws.append((row - 1, draw, result))

        for start, logits in self._blocks(hidden[[row for row, _, _ in draws]]):
            self._draw(logits, [wanted[1:] for wanted in draws[start : start + len(logits)]])
        return results

    def _blocks(self, hidden: Floats) -> Iterator[tuple[int, Floats]]:
        for start in range(0, len(hidden), len(self._logits)):
            logits = self._logits[: len(hidden) - start]
            self._decoder.logits(logits, hidden[start : start + len(logits)])
            yield start, logits

    def _score(
        self, hidden: Floats, targets: Sequence[int], top: int, result: SequenceResult
    ) -> None:
        scores = []
        for start, logits in self._blocks(hidden):
            for row, target in zip(logits, targets[start:], strict=False):
                scores.append(self._report(self._logprobs(row), target, top))
        result.scores = scores
        result.finite = not any(np.isnan(score.logprob) for score in scores)

    def _draw(self, logits: Floats, wanted: list[tuple[SampleRequest, SequenceResult]]) -> None:
        reports, settings = [], []
        for row, (draw, _) in zip(logits, wanted, strict=True):
            sampling = draw.sampling
            reports.append(None if draw.logprobs is None else self._logprobs(row))
            if sampling.adjusts_logits:
                change = adjustment(sampling, draw.history, draw.prompt_len)
                x, penalties = row[change.ids], change.penalties
                row[change.ids] = np.where(x > 0, x / penalties, x * penalties) + change.offsets
            chance = uniform(sampling.seed, len(draw.history))
            top_k = min(sampling.top_k, self._vocab_size)
            settings.append((sampling.temperature, top_k, sampling.top_p, sampling.min_p, chance))
        self._forbid(logits)

        tokens = np.empty(len(logits), np.int32)
        masks = _masks([draw for draw, _ in wanted], logits.shape[1])
        self._decoder.sample(tokens, logits, np.array(settings, np.float32), masks)
        for token, logprobs, (draw, result) in zip(tokens.tolist(), reports, wanted, strict=True):
            if token < 0:
                result.finite = False
                continue
            result.token = token
            if logprobs is not None:
                result.logprobs = self._report(logprobs, token, draw.logprobs or 0)
                result.finite &= not np.isnan(result.logprobs.logprob)

    def _forbid(self, values: Floats) -> None:
        values[..., self._num_tokens :] = -np.inf
        if len(self._unused):
            values[..., self._unused] = -np.inf

    def _logprobs(self, logits: Floats) -> Floats:
        logits = logits[: self._vocab_size]
        with np.errstate(invalid="ignore"):  # NaN is reported through `SequenceResult.finite`
            logprobs: Floats = logits - logits.max()
            logprobs -= np.log(np.exp(logprobs).sum())
        return np.maximum(logprobs, LOWEST_LOGPROB, out=logprobs)

    def _report(self, logprobs: Floats, token: int, top: int) -> TokenLogprobs:
        logprob = float(logprobs[token])
        if not top:
            return TokenLogprobs(token, logprob, ())
        self._forbid(logprobs)
        top = min(top, self._num_tokens - len(self._unused))
        ids = np.flatnonzero(logprobs >= np.partition(logprobs, -top)[-top])
        ids = ids[np.argsort(-logprobs[ids], kind="stable")[:top]]
        likeliest = zip(ids.tolist(), logprobs[ids].tolist(), strict=True)
        return TokenLogprobs(token, logprob, tuple(likeliest))
