"""Turns the last layer's rows into tokens and logprobs."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu._kernels import PANEL, Transformer
from headway.backends.cpu.packing import aligned_rows, round_up
from headway.backends.interface import (
    BackendOptions,
    ForwardBatch,
    Indices,
    SampleRequest,
    Scoring,
    SequenceOutput,
)
from headway.backends.sampling import LOWEST_LOGPROB, TokenLogprobs, adjustment, uniform

Floats = NDArray[np.float32]

LOGITS_BYTES = 16 << 20
"""Logits are computed a block of rows at a time, so that scoring a long prompt takes no more."""


def output_rows(batch: ForwardBatch) -> Indices:
    """The rows that need logits: all of a sequence that is scored, else those that are sampled."""
    rows: list[int] = []
    end = 0
    counts = batch.counts.tolist()
    for count, samples, scoring in zip(counts, batch.samples, batch.scorings, strict=True):
        end += count
        rows += range(end - (count if scoring else len(samples)), end)
    return np.array(rows, np.int32)


def _masks(requests: Sequence[SampleRequest], width: int) -> NDArray[np.uint32] | None:
    if not any(request.allowed for request in requests):
        return None
    rows = [(each.allowed or b"")[: width // 8].ljust(width // 8, b"\xff") for each in requests]
    return np.frombuffer(b"".join(rows), np.uint32).reshape(len(requests), -1)


class CpuSampler:
    """Runs the head on a batch's output rows, then samples and scores them."""

    def __init__(self, kernels: Transformer, options: BackendOptions, vocab_size: int) -> None:
        self._kernels = kernels
        self._vocab_size = vocab_size
        self._num_tokens = min(options.num_tokens, vocab_size)
        self._unused = np.array([t for t in options.unused_tokens if t < vocab_size], np.intp)
        width = round_up(vocab_size, PANEL)
        self._logits = aligned_rows(min(max(LOGITS_BYTES // (4 * width), 8), 128), width)

    def sample(self, batch: ForwardBatch, hidden: Floats) -> list[SequenceOutput]:
        """`hidden` starts with the batch's `output_rows`."""
        outputs = [SequenceOutput() for _ in batch.samples]
        rows: list[int] = []
        requests: list[tuple[SampleRequest, SequenceOutput]] = []
        end = 0
        for count, samples, scoring, output in zip(
            batch.counts.tolist(), batch.samples, batch.scorings, outputs, strict=True
        ):
            if scoring:
                self._score(hidden[end : end + len(scoring.targets)], scoring, output)
            end += count if scoring else len(samples)
            for row, request in enumerate(samples, end - len(samples)):
                rows.append(row)
                requests.append((request, output))

        for start, logits in self._blocks(hidden[rows]):
            self._sample_block(logits, requests[start : start + len(logits)])
        return outputs

    def guess(
        self, hidden: Floats, requests: Sequence[SampleRequest], num_tokens: int
    ) -> list[tuple[int, float]]:
        """Samples each row among the ids below `num_tokens`. Gives the token and its probability
        among those. A row that is not finite gives token 0, with no probability."""
        guesses = []
        for start, logits in self._blocks(hidden, num_tokens := min(num_tokens, self._num_tokens)):
            logits[:, num_tokens:] = -np.inf
            logprobs = [self._logprobs(row[:num_tokens]) for row in logits]
            wanted = [(each, SequenceOutput()) for each in requests[start : start + len(logits)]]
            self._sample_block(logits, wanted)
            for own, (_, output) in zip(logprobs, wanted, strict=True):
                guesses += [(token, math.exp(own[token])) for token in output.tokens] or [(0, 0.0)]
        return guesses

    def _blocks(self, hidden: Floats, num_tokens: int = 0) -> Iterator[tuple[int, Floats]]:
        for start in range(0, len(hidden), len(self._logits)):
            logits = self._logits[: len(hidden) - start]
            rows = hidden[start : start + len(logits)]
            self._kernels.logits(logits, rows, num_tokens or self._vocab_size)
            yield start, logits

    def _score(self, hidden: Floats, scoring: Scoring, output: SequenceOutput) -> None:
        output.scores = [
            self._report(self._logprobs(row), target, scoring.logprobs)
            for start, logits in self._blocks(hidden)
            for row, target in zip(logits, scoring.targets[start:], strict=False)
        ]
        output.finite = not any(np.isnan(score.logprob) for score in output.scores)

    def _sample_block(
        self, logits: Floats, wanted: list[tuple[SampleRequest, SequenceOutput]]
    ) -> None:
        logprobs, settings = [], []
        for row, (request, _) in zip(logits, wanted, strict=True):
            sampling = request.sampling
            logprobs.append(None if request.logprobs is None else self._logprobs(row))
            if sampling.adjusts_logits:
                change = adjustment(sampling, request.history, request.prompt_len)
                x, penalties = row[change.ids], change.penalties
                row[change.ids] = np.where(x > 0, x / penalties, x * penalties) + change.offsets
            draw = uniform(sampling.seed, len(request.history))
            top_k = min(sampling.top_k, self._vocab_size)
            settings.append((sampling.temperature, top_k, sampling.top_p, sampling.min_p, draw))
        self._mask_unused(logits)

        tokens = np.empty(len(logits), np.int32)
        masks = _masks([request for request, _ in wanted], logits.shape[1])
        self._kernels.sample(tokens, logits, np.array(settings, np.float32), masks)
        for token, own, (request, output) in zip(tokens.tolist(), logprobs, wanted, strict=True):
            if token < 0 or (own is not None and np.isnan(own[token])):
                output.finite = False
            if output.finite:
                output.tokens.append(token)
                if own is not None:
                    output.logprobs.append(self._report(own, token, request.logprobs or 0))

    def _mask_unused(self, values: Floats) -> None:
        values[..., self._num_tokens :] = -np.inf
        if len(self._unused):
            values[..., self._unused] = -np.inf

    def _logprobs(self, logits: Floats) -> Floats:
        logits = logits[: self._vocab_size]
        with np.errstate(invalid="ignore"):  # NaN is reported through `SequenceOutput.finite`
            logprobs: Floats = logits - logits.max()
            logprobs -= np.log(np.exp(logprobs).sum())
        return np.maximum(logprobs, LOWEST_LOGPROB, out=logprobs)

    def _report(self, logprobs: Floats, token: int, top: int) -> TokenLogprobs:
        logprob = float(logprobs[token])
        if not top:
            return TokenLogprobs(token, logprob, ())
        self._mask_unused(logprobs)
        top = min(top, self._num_tokens - len(self._unused))
        ids = np.flatnonzero(logprobs >= np.partition(logprobs, -top)[-top])
        ids = ids[np.argsort(-logprobs[ids], kind="stable")[:top]]
        likeliest = zip(ids.tolist(), logprobs[ids].tolist(), strict=True)
        return TokenLogprobs(token, logprob, tuple(likeliest))
