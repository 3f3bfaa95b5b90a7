"""The engine's step: plan, run, apply."""

import time
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from headway.backends.interface import ForwardBatch
from headway.checkpoints import Tokenizer
from headway.engine.grammars.masks import MaskCollector
from headway.engine.inbox import Inbox
from headway.engine.messages import Delta, Request
from headway.engine.pipeline import Pipeline, StepInput, StepOutput
from headway.engine.request_state import RequestState
from headway.exceptions import DeadlineExceeded, HeadwayError
from headway.scheduling.tokens.kv_cache import KVCacheManager
from headway.scheduling.tokens.scheduler import TokenScheduler
from headway.scheduling.tokens.sequence import Sequence, Status
from headway.scheduling.tokens.steps import ActiveSteps, ScheduledChunk, ScheduledStep
from headway.telemetry.stats import KVCacheUsage, RequestStats, StatsSnapshot, StatsTable, Stopwatch


@dataclass(slots=True)
class _Entry:
    row: RequestStats
    watch: Stopwatch
    is_resumed: bool
    """If so, its prompt and its first token have been counted."""
    last_token_at: float | None = None
    device_clock: float | None = None
    """The meter's, when this was last brought up to date. None while it has no slot."""


class EngineMeter:
    """A request without a slot is in the queue. With one, it waits for the device whenever the
    engine does, or runs a step that it is not in. Any thread may `read`."""

    def __init__(self, cache: KVCacheManager) -> None:
        self.device_clock = 0.0
        """The seconds that the engine has spent waiting for steps to run."""
        self._cache = cache
        self._sheet = StatsTable()
        self._entries: dict[Sequence, _Entry] = {}

    def added(self, sequence: Sequence, request: Request, now: float) -> None:
        row = self._sheet.row(request.urgency.tenant, request.urgency.priority)
        watch = request.stopwatch or Stopwatch()
        watch.requeue(now)
        self._entries[sequence] = _Entry(row, watch, is_resumed=bool(request.output))

    def moved(self, sequence: Sequence) -> None:
        """Its status has changed."""
        entry, now = self._entries[sequence], time.monotonic()
        if entry.device_clock is not None:
            entry.watch.device += self.device_clock - entry.device_clock
            entry.device_clock = None
        if sequence.status is Status.RUNNING:
            entry.watch.admit(now)
            entry.device_clock = self.device_clock
        elif sequence.status is Status.PREEMPTED:
            entry.watch.requeue(now)
            entry.row.preemptions += 1
        else:
            entry.watch.stop(now)
            del self._entries[sequence]

    def stepped(
        self, sequence: Sequence, delta: Delta | None, step: StepOutput, now: float
    ) -> None:
        """A step that it was in has ended."""
        entry = self._entries[sequence]
        if (waited := self.device_clock - (entry.device_clock or 0) - step.seconds) > 0:
            entry.watch.device += waited
        entry.device_clock = self.device_clock
        row = entry.row
        row.pauses += step.was_paused
        if delta is None or delta.error:
            return
        row.output_tokens += delta.token is not None
        if entry.last_token_at:
            row.between_tokens.observe(now - entry.last_token_at)
        elif not entry.is_resumed:
            row.first_token.observe(now - entry.watch.asked_at)
            row.prompt_tokens += sequence.prompt_len
            row.cached_tokens += sequence.cached_tokens
        entry.last_token_at = now

    def read(self) -> StatsSnapshot:
        pool, size = self._cache.pool, self._cache.page_size
        kv = KVCacheUsage((pool.size - pool.unheld) * size, pool.idle * size, pool.size * size)
        return StatsSnapshot(self._sheet.increments(), kv=kv)


class EngineCore:
    """Runs requests on a model's stages, a step at a time.

    Any thread may use `inbox`, even during a step. The rest is for one thread at a time.
    """

    def __init__(self, pipeline: Pipeline, scheduler: TokenScheduler, tokenizer: Tokenizer) -> None:
        self.scheduler = scheduler
        self.inbox = Inbox(pipeline)
        self.meter = EngineMeter(scheduler.cache)
        scheduler.watch(self._moved)
        self._masks = MaskCollector(scheduler.policy)
        self._pipeline = pipeline
        self._tokenizer = tokenizer
        self._generations: dict[str, RequestState] = {}
        self._deltas: list[Delta] = []  # for the next `step` to return

    @property
    def has_work(self) -> bool:
        return bool(self._generations or self._deltas or self.inbox)

    def add(self, requests: Iterable[Request]) -> None:
        """Queues requests, which start at once if there is room."""
        now = time.monotonic()
        for request in requests:
            try:
                generation = RequestState(request, self._tokenizer)
                self.scheduler.add(generation.sequence, now)
                self._generations[request.id] = generation
                self.meter.added(generation.sequence, request, now)
                self._ask_for_mask(generation)
            except HeadwayError as error:
                self._deltas.append(Delta(request.id, error=error))
        self.scheduler.refill()

    def abort(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            if generation := self._generations.pop(request_id, None):
                self._deltas.append(generation.abort())
                self.scheduler.finish(generation.sequence, Status.ABORTED)
        self.scheduler.refill()

    def step(self) -> list[Delta]:
        """Runs one step, or as much of it as comes before better work arrives."""
        if self._pipeline.lost_state():
            self._restart()
        active_steps = self._start_steps()
        is_idle = bool(self._masks.busy) and active_steps.next_of(active_steps.steps) is None
        for outcome in () if is_idle else self._run():
            if step := self.scheduler.unfinished_steps.get(outcome.step):
                self._apply(step, outcome)
        if self._masks.busy:
            self._collect_masks(is_idle=is_idle and not self._deltas)
        if self._deltas and self._pipeline.is_remote:  # the stages work while these go out
            self._start_steps()
        deltas, self._deltas = self._deltas, []
        return deltas

    def read_inbox(self) -> None:
        requests, cancelled = self.inbox.take(self.scheduler.best_class)
        if cancelled:
            self.abort(cancelled)
        if requests:
            self.add(requests)
        while self.inbox.lifted:
            self._lift(*self.inbox.lifted.popleft())

    def _lift(self, request_id: str, priority: float) -> None:
        """The request starts again from its tokens so far, most of which the prefix cache has."""
        generation = self._generations.get(request_id)
        if generation and priority < generation.request.urgency.priority:
            request, output = generation.request, generation.output
            self.scheduler.finish(generation.sequence, Status.ABORTED)
            urgency = replace(request.urgency, priority=priority)
            self.add([replace(request, urgency=urgency, output=output)])

    def _start_steps(self) -> ActiveSteps:
        self.read_inbox()
        now = time.monotonic()
        for sequence in self.scheduler.expire(now):
            self._report(sequence, DeadlineExceeded("the deadline passed before the reply ended"))
        steps = self.scheduler.plan(now, self._pipeline.depth)
        fresh = [
            StepInput(step.id, self._batch(step.chunks), tuple(step.indices)) for step in steps
        ]
        self._pipeline.start(fresh, active_steps := self.scheduler.active_steps())
        return active_steps

    def _run(self) -> list[StepOutput]:
        began = time.monotonic()
        try:
            return self._pipeline.run()
        except HeadwayError as error:
            for generation in list(self._generations.values()):
                self._fail(generation.sequence, copy(error))
            return []
        finally:
            self.meter.device_clock += time.monotonic() - began

    def _restart(self) -> None:
        steps = self.scheduler.unfinished_steps.values()
        for sequence in [chunk.sequence for step in steps for chunk in step.chunks]:
            if error := self._generations[sequence.id].note_lost_step():
                self._fail(sequence, error)
        self.scheduler.restart()

    def _apply(self, step: ScheduledStep, outcome: StepOutput) -> None:
        self.scheduler.commit(step, outcome.seconds, now := time.monotonic(), outcome.was_paused)
        for chunk, place in zip(step.chunks, step.indices, strict=True):
            sequence = chunk.sequence
            generation = self._generations[sequence.id]
            delta = generation.take(chunk, outcome.results[place])
            self.meter.stepped(sequence, delta, outcome, now)
            if sequence.awaits_mask:
                self._ask_for_mask(generation)
                self._masks.planner.stepped(outcome.seconds)
            elif delta:
                self._give(sequence, delta)
        self.scheduler.refill()

    def _give(self, sequence: Sequence, delta: Delta) -> None:
        self._deltas.append(delta)
        if delta.is_last:
            del self._generations[sequence.id]
            self.scheduler.finish(sequence, Status.FAILED if delta.error else Status.COMPLETED)

    def _ask_for_mask(self, generation: RequestState) -> None:
        if generation.sequence.awaits_mask and (matcher := generation.request.matcher):
            self._masks.want(generation.sequence, matcher)

    def _collect_masks(self, *, is_idle: bool) -> None:
        best, inbox = self.scheduler.best_class, self.inbox

        def is_interrupted() -> bool:
            return bool(inbox if is_idle else inbox.pause_word[0] < best)

        found = self._masks.collect(best, is_idle=is_idle, is_interrupted=is_interrupted)
        for sequence, place in found.items():
            if isinstance(place, HeadwayError):
                self._fail(sequence, place)
            elif delta := self._generations[sequence.id].follow(place):
                self._give(sequence, delta)
        self.scheduler.refill()

    def _moved(self, sequence: Sequence) -> None:
        self.meter.moved(sequence)
        if sequence.status not in (Status.RUNNING, Status.PREEMPTED):
            self._masks.forget(sequence)

    def _batch(self, chunks: list[ScheduledChunk]) -> ForwardBatch:
        tokens: list[int] = []
        pages = np.zeros((len(chunks), max(len(c.sequence.pages) for c in chunks)), np.int32)
        draws, scorings = [], []
        for index, chunk in enumerate(chunks):
            sequence, start, rows = chunk
            tokens += sequence.tokens[start : start + rows]
            pages[index, : len(sequence.pages)] = sequence.pages
            generation = self._generations[sequence.id]
            draws.append(generation.draw(chunk))
            scorings.append(generation.scoring(chunk))
        return ForwardBatch(
            tokens=np.array(tokens, np.int32),
            starts=np.array([chunk.start for chunk in chunks], np.int32),
            counts=np.array([chunk.rows for chunk in chunks], np.int32),
            pages=pages,
            draws=draws,
            scorings=scorings,
        )

    def _fail(self, sequence: Sequence, error: HeadwayError) -> None:
        self.scheduler.finish(sequence, Status.FAILED)
        self._report(sequence, error)

    def _report(self, failed: Sequence, error: HeadwayError) -> None:
        del self._generations[failed.id]
        self._deltas.append(Delta(failed.id, error=error))
