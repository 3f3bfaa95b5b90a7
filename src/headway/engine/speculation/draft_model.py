"""Drafts from a small model, which has a backend and a KV cache of its own."""

import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import islice
from math import exp
from typing import NamedTuple

from headway.backends.interface import (
    ForwardBatch,
    ModelBackend,
    Pause,
    SampleRequest,
    SequenceOutput,
)
from headway.backends.sampling import Sampling
from headway.device.turn import Turn
from headway.engine.batches import forward_batch
from headway.engine.messages import Request
from headway.scheduling.tokens.bounded_state import RecurrentStateManager
from headway.scheduling.tokens.cost import ONE_TOKEN, CostModel, StepShape
from headway.scheduling.tokens.drafts import Draft
from headway.scheduling.tokens.kv_cache import KVCacheManager
from headway.scheduling.tokens.sequence import Sequence, Status
from headway.scheduling.tokens.steps import LONG_STEP, ScheduledChunk
from headway.urgency import PriorityClass, Urgency

logger = logging.getLogger("headway.llm.draft_model")

MAX_SEQUENCES = 16
"""The most that it drafts for at once. A larger batch has no rows to spare for drafts."""
MAX_LAG = 16
"""A sequence's *lag* is the tokens that the draft model has yet to compute. With more than this, it
must catch up before it gets drafts."""
EXPECTED_TOKENS = 64
"""A reply is expected to go on for this many tokens, or for as many as it has had."""
PROBE_PERIOD = 128
"""It times a pass in one of this many rounds that have no use for it, so that an estimate from a
slow spell of the machine cannot rule it out for good."""


class _Entry(NamedTuple):
    request: Request
    own: Sequence
    """The sequence in the draft model's cache. It shares the engine's list of tokens."""


class DraftModel:
    """The `StepwiseDrafter` behind `--draft-model`.

    Only tokens that the target has given are committed to the cache. A draft's rows write past
    them, and those that are accepted run again in the next round's first pass, where they cost next
    to nothing. So no state is ever rolled back, and a pass that pauses is simply dropped.
    """

    source = "model"

    def __init__(
        self, backend: ModelBackend, turn: Turn, cost: CostModel, *, max_len: int, vocab_size: int
    ) -> None:
        self.cache = KVCacheManager(backend.capacity)
        self._backend, self._turn, self._cost = backend, turn, cost
        self._max_len, self._vocab_size = max_len, vocab_size
        self._entries: dict[Sequence, _Entry] = {}  # by the engine's sequence
        self._has_failed = self._has_turn = False
        self._unused_rounds = 0

    def add(self, request: Request, sequence: Sequence) -> None:
        if self._has_failed:
            return
        own = Sequence(sequence.id, sequence.tokens, sequence.urgency, hints=sequence.hints)
        own.prompt_len = sequence.prompt_len
        self._entries[sequence] = _Entry(request, own)

    def forget(self, sequence: Sequence) -> None:
        if (entry := self._entries.pop(sequence, None)) and entry.own.pages:
            self.cache.free(entry.own)

    def is_ready(self, sequence: Sequence) -> bool:
        entry = self._entries.get(sequence)
        if entry is None or len(sequence.tokens) >= self._max_len:
            return False
        return 0 < entry.own.remaining <= MAX_LAG

    def catch_up(self, sequences: Collection[Sequence], saving: float) -> None:
        """Runs one short pass for those whose coming tokens will repay all that they lag by."""
        if saving <= 0:
            self._unused_rounds += 1
            if self._unused_rounds % PROBE_PERIOD == 0 and not self._has_failed:
                self._probe(next(iter(sequences)).urgency)
            return
        lagging = [s for s in sequences if s in self._entries and not self.is_ready(s)]
        chunks, shape, predict = [], StepShape(), self._cost.predict
        seconds = LONG_STEP * predict(ONE_TOKEN)
        for sequence in sorted(lagging, key=lambda s: self._entries[s].own.remaining):
            if not (self._is_worth_catching_up(sequence, saving) and self._make_room(sequence)):
                continue
            own = self._entries[sequence].own
            rows = min(own.remaining - 1, self._backend.capacity.max_step_rows - shape.rows)
            while rows > MAX_LAG and predict(shape.plus(own.computed, rows, 0)) > seconds:
                rows = rows * 3 // 4
            if rows > 0:
                chunks.append(ScheduledChunk(own, own.computed, rows))
                shape = shape.plus(own.computed, rows, 0)
            if rows < own.remaining - 1:
                break
        self._run(chunks, [[] for _ in chunks])

    def seconds(self, drafts: Mapping[Sequence, Draft]) -> float:
        """A first pass has about two rows for each sequence. `catch_up` weighs any longer lag."""
        shape = StepShape()
        for sequence, draft in drafts.items():
            shape = shape.plus(len(sequence.tokens), 1 if draft.tokens else 2, 1)
        return self._cost.predict(shape)

    def extend(self, drafts: Mapping[Sequence, Draft]) -> None:
        sequences = [s for s in islice(drafts, MAX_SEQUENCES) if self._reserve(s, drafts[s])]
        chunks = [self._chunk(sequence, drafts[sequence]) for sequence in sequences]
        samples = [[self._sample(sequence, drafts[sequence])] for sequence in sequences]
        for sequence, output in zip(sequences, self._run(chunks, samples), strict=False):
            if not output.finite:
                self.forget(sequence)
            elif output.tokens[0] not in self._entries[sequence].request.stop_token_ids:
                drafts[sequence].append(output.tokens[0], exp(output.logprobs[0].logprob))

    def end_round(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self._turn.release()

    def trim_memory(self) -> bool:
        slots = self.cache.slots.pool.trim(MAX_SEQUENCES) if self.cache.slots else []
        if slots:
            self._backend.begin(ForwardBatch.trimming(slots))
        return bool(slots)

    def _probe(self, urgency: Urgency) -> None:
        own = Sequence("", [0], urgency)
        if not self.cache.shortfall(own, headroom=0):
            self.cache.fill(own)
            sample = SampleRequest(Sampling(0, temperature=0), own.tokens, 1, logprobs=0)
            self._run([ScheduledChunk(own, 0, 1)], [[sample]])
            self.cache.free(own)

    def _is_worth_catching_up(self, sequence: Sequence, saving: float) -> bool:
        request, own = self._entries[sequence]
        given = len(own.tokens) - own.prompt_len
        left = min(request.max_tokens - given, self._max_len - len(own.tokens))
        if (expected := min(left, max(given, EXPECTED_TOKENS))) <= 0:
            return False
        start = own.computed + len(self.cache.prefix_hit(own)) * self.cache.page_size
        shape = StepShape().plus(start, len(own.tokens) - start, 0)
        return self._cost.predict(shape) < expected * saving

    def _make_room(self, sequence: Sequence) -> bool:
        """Gives a sequence the memory for its tokens, if need be that of preempted or less urgent
        ones. If that is not enough it is forgotten: equals would evict each other step by step."""
        own, own_class = self._entries[sequence].own, sequence.urgency.priority_class
        self.cache.suspend(own)  # releases the state slots of its last draft
        donors = (
            entry.own
            for other, entry in self._entries.items()
            if entry.own.pages
            and (other.status is not Status.RUNNING or other.urgency.priority_class > own_class)
        )
        while self.cache.shortfall(own, headroom=0):
            if (donor := next(donors, None)) is None:
                self.forget(sequence)
                return False
            self.cache.free(donor)
        self.cache.fill(own)
        return True

    def _reserve(self, sequence: Sequence, draft: Draft) -> bool:
        """Makes room for the pass that gives the draft its next token, if there can be one."""
        if not (count := len(draft.tokens)):
            return self.is_ready(sequence) and self._make_room(sequence)
        entry = self._entries.get(sequence)
        if entry is None or len(sequence.tokens) + count > self._max_len:
            return False
        own, windows, slots = entry.own, self.cache.windows, self.cache.slots
        if slots and count == 1:
            # The first pass may have made a snapshot of one slot, and the draft's rows need two.
            has_slots = self._make_room(sequence) and slots.reserve_drafts(own, 1) == 1
            if not has_slots:
                return False
        if windows:
            if windows.lacking(own, count) > windows.pool.available_to_drafts(own.urgency.priority):
                return False
            windows.fill(own, count)
        return self.cache.reserve_positions(own, len(own.tokens), count) == count

    def _chunk(self, sequence: Sequence, draft: Draft) -> ScheduledChunk:
        """A first pass computes the tokens that are new. Each later one takes the last draft."""
        own = self._entries[sequence].own
        if not draft.tokens:
            return ScheduledChunk(own, own.computed, own.remaining)
        return ScheduledChunk(own, len(own.tokens) + len(draft.tokens) - 1, 1, (draft.tokens[-1],))

    def _sample(self, sequence: Sequence, draft: Draft) -> SampleRequest:
        """With the request's seed and settings, the draw is the target's wherever the two models'
        distributions are close, at any temperature."""
        sampling, size = self._entries[sequence].request.sampling, self._vocab_size
        if not sampling.adjusts_logits:
            history = range(len(sequence.tokens) + len(draft.tokens))  # only its length is read
            return SampleRequest(sampling, history, sequence.prompt_len, logprobs=0)
        tokens = [token if token < size else 0 for token in sequence.tokens] + draft.tokens
        bias = {token: value for token, value in sampling.logit_bias.items() if token < size}
        sampling = replace(sampling, logit_bias=bias)
        return SampleRequest(sampling, tokens, sequence.prompt_len, logprobs=0)

    def _run(
        self, chunks: list[ScheduledChunk], samples: list[list[SampleRequest]]
    ) -> list[SequenceOutput]:
        """Returns nothing if the pass got no turn, paused for a better class, or failed."""
        if not chunks:
            return []
        priority = min(chunk.sequence.urgency.priority for chunk in chunks)
        self._has_turn = self._has_turn or self._turn.take(priority)
        if not self._has_turn:
            return []
        began = time.perf_counter()
        try:
            forward = self._backend.begin(self._batch(chunks, samples))
            if not forward.advance(Pause(self._turn.pause_word, PriorityClass.of(priority))):
                return []
            outputs = forward.results()
        except Exception:
            logger.exception("The draft model failed, so replies go on without it")
            self._has_failed, self._entries = True, {}
            return []
        self._cost.observe(_shape(chunks), time.perf_counter() - began)
        for chunk in chunks:
            if not chunk.drafts:
                self.cache.commit(chunk.sequence, chunk.rows, rejected=0)
        return outputs

    def _batch(
        self, chunks: list[ScheduledChunk], samples: list[list[SampleRequest]]
    ) -> ForwardBatch:
        for own, start, rows, drafts in chunks:
            if not drafts:
                self.cache.reserve_snapshots(own, start + rows)
        batch = forward_batch(self.cache, chunks, samples, [None] * len(chunks))
        batch.tokens[batch.tokens >= self._vocab_size] = 0  # tokens that only the target has
        if self.cache.slots:
            _alternate_slots(batch, chunks, self.cache.slots)
        return batch


def _alternate_slots(
    batch: ForwardBatch, chunks: list[ScheduledChunk], slots: RecurrentStateManager
) -> None:
    """Has a draft's rows write two slots in turn, so that the committed state stays as it is."""
    assert batch.read_slots is not None
    assert batch.write_slots is not None
    last_rows = (batch.counts.cumsum() - 1).tolist()
    for index, (own, start, _, drafts) in enumerate(chunks):
        if drafts:
            pair = [*slots.writes(own, len(own.tokens) + 1).values()]
            earlier_drafts = start - len(own.tokens)
            batch.write_slots[last_rows[index]] = pair[earlier_drafts % 2]
            if earlier_drafts:
                batch.read_slots[index] = pair[(earlier_drafts - 1) % 2]


def _shape(chunks: list[ScheduledChunk]) -> StepShape:
    shape = StepShape()
    for chunk in chunks:
        shape = shape.plus(chunk.start, chunk.rows, chunk.ends_sequence)
    return shape
