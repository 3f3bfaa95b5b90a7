"""Turns the hidden states of a step into results: tokens, and logprobs where they are asked for."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headway.backends.interface import (
    BackendOptions,
    ForwardBatch,
    SampleRequest,
    Scoring,
    SequenceResult,
)
from headway.backends.logits import adjust, mask, read_logprobs
from headway.backends.sampling import TokenLogprobs
from headway.backends.torch.decoder import TritonDecoder
from headway.backends.torch.device import TorchDevice
from headway.backends.torch.kernels.sampling import NOT_FINITE, sample_tokens
from headway.backends.torch.kernels.step import StepTensors


class TorchSampler:
    """A plain draw is part of the step's graph. The rest is launched after it, only when needed."""

    def __init__(
        self, decoder: TritonDecoder, vocab_size: int, options: BackendOptions, device: TorchDevice
    ) -> None:
        self._decoder = decoder
        self._device = device
        # Prompts are scored this many rows at a time, so it is never very few.
        rows = max(options.max_num_seqs, 64)
        self._logits = torch.empty(
            rows, vocab_size, dtype=torch.float32, device=device.torch_device
        )
        # The kernel writes tokens straight to the host, where they are valid once it has ended.
        self._tokens = torch.zeros(rows, dtype=torch.int32, pin_memory=device.is_gpu)
        self._drawn = self._tokens.numpy()
        can_sample = np.arange(vocab_size) < options.num_tokens
        can_sample[list(options.unused_tokens)] = False
        self._num_candidates = int(can_sample.sum())
        self._can_sample = torch.tensor(can_sample, dtype=torch.int8, device=device.torch_device)

    @property
    def scratch_bytes(self) -> int:
        """The most that penalties and logprobs allocate during a step."""
        return 4 * self._logits.nbytes

    @property
    def logits(self) -> Tensor:
        """(draws, vocab_size) as the last step left them."""
        return self._logits

    def draw(self, step: StepTensors) -> None:
        logits = self._logits[: len(step.sample_rows)]
        self._decoder.run_head(logits, step.sample_rows, step.num_samples)
        sample_tokens(self._tokens, logits, self._can_sample, step, self._device)

    def collect(self, batch: ForwardBatch, step: StepTensors) -> list[SequenceResult]:
        """Waits for the step, which has been launched with its `draw`."""
        results = [SequenceResult() for _ in batch.draws]
        draws = [draw for draw in batch.draws if draw]
        drawing = [result for result, draw in zip(results, batch.draws, strict=True) if draw]
        if any(draw.sampling.adjusts_logits or draw.allowed for draw in draws):
            self._draw_again(draws, step)
        self._device.synchronize()
        for result, token in zip(drawing, self._drawn[: len(draws)].tolist(), strict=True):
            if token == NOT_FINITE:
                result.finite = False
            else:
                result.token = token
        self._add_logprobs(drawing, draws)
        # Scoring overwrites the logits, so it comes last.
        for index, scoring in enumerate(batch.scorings):
            if scoring:
                self._add_scores(results[index], scoring, int(batch.counts[:index].sum()))
        return results

    def _draw_again(self, draws: Sequence[SampleRequest], step: StepTensors) -> None:
        """Penalties take the host a while to work out, which it does while the layers run."""
        logits = self._logits[: len(draws)]
        if any(draw.sampling.adjusts_logits for draw in draws):
            logits = adjust(logits, draws)
        if any(draw.allowed for draw in draws):
            logits = mask(logits, draws)
        with self._device.current():
            sample_tokens(self._tokens, logits, self._can_sample, step, self._device)

    def _add_logprobs(
        self, results: Sequence[SequenceResult], draws: Sequence[SampleRequest]
    ) -> None:
        asked = [
            (row, result.token, draw.logprobs)
            for row, (result, draw) in enumerate(zip(results, draws, strict=True))
            if draw.logprobs is not None and result.token is not None
        ]
        if asked:
            rows, tokens, counts = zip(*asked, strict=True)
            entries = self._read_logprobs(self._logits[list(rows)], tokens, counts)
            for row, entry in zip(rows, entries, strict=True):
                results[row].logprobs = entry

    def _add_scores(self, result: SequenceResult, scoring: Scoring, first_row: int) -> None:
        scores = []
        for start in range(0, len(scoring.targets), len(self._logits)):
            targets = scoring.targets[start : start + len(self._logits)]
            # Copied, not made by a kernel, because the head reads them before it waits for one.
            rows, count = (
                torch.tensor(values, dtype=torch.int32, device=self._device.torch_device)
                for values in (np.arange(len(targets)) + first_row + start, [len(targets)])
            )
            with self._device.current():
                self._decoder.run_head(self._logits, rows, count)
            logits = self._logits[: len(targets)]
            if not logits.isfinite().all():
                result.finite = False
                return
            scores += self._read_logprobs(logits, targets, [scoring.logprobs] * len(targets))
        result.scores = scores

    def _read_logprobs(
        self, logits: Tensor, tokens: Sequence[int], counts: Sequence[int]
    ) -> list[TokenLogprobs]:
        counts = [min(count, self._num_candidates) for count in counts]
        return read_logprobs(logits, self._can_sample, tokens, counts)
