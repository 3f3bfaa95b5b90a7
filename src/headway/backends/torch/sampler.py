"""Turns the hidden states of a step into tokens, and into logprobs where they are asked for."""

from collections.abc import Sequence

import numpy as np
import torch

from headway.backends.interface import BackendOptions, ForwardBatch, Scoring, SequenceOutput
from headway.backends.logits import Candidates, adjust
from headway.backends.torch.decoder import TritonDecoder
from headway.backends.torch.device import TorchDevice
from headway.backends.torch.kernels.sampling import NOT_FINITE, sample_tokens
from headway.backends.torch.kernels.step import StepTensors


class TorchSampler:
    """Runs the output head and samples from its logits.

    Plain sampling is part of the step's graph. Penalties, masks and logprobs are launched after
    the graph, so only the steps that ask for them pay.
    """

    def __init__(
        self, decoder: TritonDecoder, vocab_size: int, options: BackendOptions, device: TorchDevice
    ) -> None:
        self._decoder = decoder
        self._device = device
        self._candidates = Candidates(options, vocab_size, device.torch_device)
        # Prompts are scored this many rows at a time, so it is never very few.
        rows = max(options.max_num_seqs, 64)
        self.logits = torch.empty(rows, vocab_size, dtype=torch.float32, device=device.torch_device)
        """A row for each sample, as the last step left them."""
        self.scratch_bytes = 4 * self.logits.nbytes
        """The most that penalties and logprobs allocate during a step."""
        # The kernel writes tokens straight to the host, where they are valid once it has ended.
        self._tokens = torch.zeros(rows, dtype=torch.int32, pin_memory=device.is_gpu)
        self._host_tokens = self._tokens.numpy()

    def launch(self, step: StepTensors) -> None:
        logits = self.logits[: len(step.sample_rows)]
        self._decoder.run_head(logits, step.sample_rows, step.num_samples)
        sample_tokens(self._tokens, logits, self._candidates.mask, step, self._device)

    def collect(self, batch: ForwardBatch, step: StepTensors) -> list[SequenceOutput]:
        """Waits for the step, whose graph included `launch`."""
        requests = [request for each in batch.samples for request in each]
        if any(request.sampling.adjusts_logits or request.allowed for request in requests):
            # The host works out the penalties while the layers run, and then samples again.
            logits = adjust(self.logits[: len(requests)], requests)
            with self._device.current():
                sample_tokens(self._tokens, logits, self._candidates.mask, step, self._device)
        self._device.synchronize()

        sampled = enumerate(self._host_tokens[: len(requests)].tolist())
        outputs, asked = [SequenceOutput() for _ in batch.samples], []
        for output, each in zip(outputs, batch.samples, strict=True):
            for request, (row, token) in zip(each, sampled, strict=False):
                output.finite &= token != NOT_FINITE
                if output.finite:
                    output.tokens.append(token)
                    if request.logprobs is not None:
                        asked.append((output, row, token, request.logprobs))
        if asked:
            self._add_logprobs(asked)
        # Scoring overwrites the logits, so it comes last.
        for index, scoring in enumerate(batch.scorings):
            if scoring and not self._score(outputs[index], scoring, batch.counts[:index].sum()):
                outputs[index] = SequenceOutput(finite=False)
        return outputs

    def _add_logprobs(self, asked: Sequence[tuple[SequenceOutput, int, int, int]]) -> None:
        """Each entry is an output, a row of the logits, its token, and how many others to list."""
        outputs, rows, tokens, counts = zip(*asked, strict=True)
        entries = self._candidates.logprobs(self.logits[list(rows)], tokens, counts)
        for output, entry in zip(outputs, entries, strict=True):
            output.logprobs.append(entry)

    def _score(self, output: SequenceOutput, scoring: Scoring, first_row: int) -> bool:
        """Sets `output.scores`, or returns False if a scored row is not finite."""
        scores = []
        for start in range(0, len(scoring.targets), len(self.logits)):
            targets = scoring.targets[start : start + len(self.logits)]
            # Copied, not made by a kernel, because the head reads them before it waits for one.
            rows, count = (
                torch.tensor(values, dtype=torch.int32, device=self._device.torch_device)
                for values in (np.arange(len(targets)) + first_row + start, [len(targets)])
            )
            with self._device.current():
                self._decoder.run_head(self.logits, rows, count)
            logits = self.logits[: len(targets)]
            if not logits.isfinite().all():
                return False
            scores += self._candidates.logprobs(logits, targets, [scoring.logprobs] * len(targets))
        output.scores = scores
        return True
