"""Runs a model's `DraftHead`: keeps its keys and values beside the model's, and guesses tokens.

The head's entry at position p depends on the tokens up to p alone, like the model's. So it shares
the model's page table, and the prefix cache and preemption need not know of it. That entry needs
the model's output at p - 1, which may be from an earlier step, so each state slot holds one.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from headway.backends.cpu.blocks.recurrent import allocate_slots
from headway.backends.cpu.memory import allocate_cache, plan_capacity
from headway.backends.cpu.model import CpuModel
from headway.backends.cpu.sampler import CpuSampler, Floats
from headway.backends.interface import (
    Activations,
    BackendOptions,
    DraftRequest,
    ForwardBatch,
    Indices,
    Pause,
    SampleRequest,
    SequenceOutput,
    is_due,
)
from headway.checkpoints import Checkpoint
from headway.checkpoints.weights import Weights
from headway.device.machine import available_memory
from headway.exceptions import OutOfMemoryError
from headway.scheduling.tokens.limits import BackendCapacity

logger = logging.getLogger("headway.llm.loading")

_NO_ROWS = np.empty(0, np.int32)


def with_draft_head_if_it_fits(checkpoint: Checkpoint, options: BackendOptions) -> Checkpoint:
    """Leaves the head out if the model, or its longest sequence, has room only without it. The
    plan of a split model has decided that already."""

    def room(each: Checkpoint) -> tuple[bool, bool]:
        """Whether the model fits, and whether its longest sequence does."""
        memory = {"weights": each.weights.nbytes, "available": available_memory()}
        try:
            capacity = plan_capacity(each.spec, options, **memory)
        except OutOfMemoryError:
            return False, False
        return True, capacity.num_tokens >= options.max_model_len

    drafting = checkpoint.with_draft_head()
    planned = options.capacity
    fits = planned.has_draft_head if planned else room(drafting) >= room(checkpoint)
    if drafting.spec.draft_head and not fits:
        logger.warning("%s runs without its draft head, for lack of memory.", checkpoint.name)
        return checkpoint
    return drafting


@dataclass(slots=True)
class _Chain:
    """One sequence's drafts in the making. Each is guessed from the one before."""

    index: int  # of the sequence in its batch
    request: DraftRequest
    output: SequenceOutput
    sample: SampleRequest  # that gave `token`
    token: int
    previous: Floats  # the normed output that gave `token`
    probability: float = 1.0  # of all its drafts

    def next_sample(self) -> SampleRequest:
        """With the draw that the model will use, so that close distributions pick the same token.
        A grammar's mask is not known yet."""
        sample, length = self.sample, len(self.sample.history) + 1
        history = [*sample.history, self.token] if sample.sampling.adjusts_logits else range(length)
        return replace(sample, history=history, logprobs=None, allowed=None)

    def append(
        self, sample: SampleRequest, token: int, probability: float, previous: Floats
    ) -> None:
        self.sample, self.token, self.previous = sample, token, previous
        self.probability *= probability
        self.output.drafts.append(token)
        self.output.draft_probabilities.append(probability)

    @property
    def is_complete(self) -> bool:
        most, least, _ = self.request
        return len(self.output.drafts) >= most or self.probability < least


class CpuDraftHead:
    """Nothing that it computes reaches a reply: an output that is not finite is a wrong guess."""

    def __init__(
        self, model: CpuModel, weights: Weights, options: BackendOptions, capacity: BackendCapacity
    ) -> None:
        head = model.spec.draft_head
        assert head
        own, layer = weights.draft_head()
        self._model, self._size, self._eps = model, head.hidden_size, head.norm.eps
        self._gains = {name: own[f"{name}_norm.weight"] for name in ("token", "hidden", "final")}
        self._gains["model"] = weights.final_norm()["weight"]
        self._last_outputs = allocate_slots(head.state.values, capacity.num_state_slots)
        pages = allocate_cache(head.layer.mixer, capacity.num_pages, options.kv_cache_dtype)
        self.kernels = model.draft_kernels(own, layer, pages)
        self._sampler = CpuSampler(self.kernels, options, model.spec.vocab_size)

    def embed(self, tokens: Indices) -> Floats:
        embedded = np.empty((len(tokens), self._model.width), np.float32)
        self._model.embed(embedded, tokens)
        return embedded

    def store(self, batch: ForwardBatch, embedded: Floats, hidden: Activations) -> None:
        """Writes the keys and values of all the batch's rows. `hidden` is the model's output."""
        assert batch.read_slots is not None
        assert batch.write_slots is not None
        outputs = self._norm("model", hidden)
        previous = np.empty_like(outputs)
        previous[1:] = outputs[:-1]
        firsts, goes_on = batch.counts.cumsum() - batch.counts, batch.starts > 0
        previous[firsts] = 0
        previous[firsts[goes_on]] = self._last_outputs[batch.read_slots[goes_on]]
        is_kept = batch.write_slots >= 0
        self._last_outputs[batch.write_slots[is_kept]] = outputs[is_kept]
        self._run(embedded, previous, batch.starts, batch.counts, batch.pages, _NO_ROWS)

    def draft(
        self,
        batch: ForwardBatch,
        hidden: Activations,
        outputs: Sequence[SequenceOutput],
        pause: Pause | None,
    ) -> None:
        """Answers the batch's `draft_requests`, a token for each in one pass. The keys and values
        that it writes lie past those of the committed tokens, so the next step replaces them."""
        chains = self._start_chains(batch, hidden, outputs)
        while (chains := [each for each in chains if not each.is_complete]) and not is_due(pause):
            rows = self._run(
                self.embed(np.array([chain.token for chain in chains], np.int32)),
                np.stack([chain.previous for chain in chains]),
                np.array([len(chain.sample.history) for chain in chains], np.int32),
                np.ones(len(chains), np.int32),
                batch.pages[[chain.index for chain in chains]],
            )
            samples = [chain.next_sample() for chain in chains]
            guesses = self._sampler.guess(rows, samples, max(x.request.num_tokens for x in chains))
            for chain, sample, guess, previous in zip(
                chains, samples, guesses, self._norm("final", rows), strict=True
            ):
                chain.append(sample, *guess, previous)

    def _start_chains(
        self, batch: ForwardBatch, hidden: Activations, outputs: Sequence[SequenceOutput]
    ) -> list[_Chain]:
        """Each starts from the first token that differs from the step's own draft, or the last."""
        chains, ends = [], batch.counts.cumsum().tolist()
        for index, (request, samples, output, end) in enumerate(
            zip(batch.draft_requests, batch.samples, outputs, ends, strict=True)
        ):
            for row, (sample, token) in enumerate(
                zip(samples, output.tokens, strict=False), end - len(samples)
            ):
                if request and (row + 1 == end or token != batch.tokens[row + 1]):
                    previous = self._norm("model", hidden[row])
                    chains.append(_Chain(index, request, output, sample, token, previous))
                    break
        return chains

    def _run(
        self,
        embedded: Floats,
        previous: Floats,
        starts: Indices,
        counts: Indices,
        pages: Indices,
        output_rows: Indices | None = None,
    ) -> Activations:
        """Runs the head's layer, and returns its rows from before the final norm. The layout of a
        row is that of `CpuModel.draft_kernels`."""
        size, width = self._size, self._model.width
        rows = np.zeros((len(embedded), 3 * width), np.float32)
        rows[:, width : width + size] = self._norm("token", embedded)
        rows[:, 2 * width : 2 * width + size] = self._norm("hidden", previous)
        self.kernels.run(rows, starts, counts, pages, None, None, None, output_rows, 0, 1, None, 0)
        return rows

    def _norm(self, name: str, rows: Floats) -> Floats:
        """An RMS norm of each row's first columns."""
        x = rows[..., : self._size]
        with np.errstate(all="ignore"):
            squares = np.einsum("...i,...i", x, x)[..., None]
            normed: Floats = x / np.sqrt(squares / self._size + self._eps) * self._gains[name]
        return normed
