"""The engine's step (plan, run, apply), and the metrics that it records."""

import time
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, replace
from operator import eq

from headway.backends.interface import ForwardBatch
from headway.checkpoints import Tokenizer
from headway.engine.batches import forward_batch
from headway.engine.grammars.masks import MaskCollector
from headway.engine.inbox import Inbox
from headway.engine.messages import Delta, Request
from headway.engine.pipeline import Pipeline, StepInput, StepOutput
from headway.engine.request_state import RequestState
from headway.engine.speculation.speculator import Speculator
from headway.exceptions import DeadlineExceeded, HeadwayError
from headway.scheduling.tokens.draft_lengths import NO_DRAFTS
from headway.scheduling.tokens.kv_cache import KVCacheManager
from headway.scheduling.tokens.scheduler import TokenScheduler
from headway.scheduling.tokens.sequence import Sequence, Status
from headway.scheduling.tokens.steps import ActiveStep, ActiveSteps, ScheduledChunk, ScheduledStep
from headway.telemetry.stats import KVCacheUsage, RequestStats, StatsSnapshot, StatsTable, Stopwatch
from headway.urgency import NAMED_PRIORITIES, PriorityClass

TRIMMED_AT_ONCE = 16
"""State slots. A request that arrives meanwhile waits for these."""
_TRIM_STEP = -1  # the scheduler's ids count up from zero


class EngineCore:
    """Runs requests on a model's stages, a step at a time.

    Any thread may use `inbox`, even during a step. The rest is for one thread at a time.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        scheduler: TokenScheduler,
        tokenizer: Tokenizer,
        speculator: Speculator | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.speculator = speculator
        self.inbox = Inbox(pipeline)
        self.meter = EngineMeter(scheduler.cache)
        scheduler.watch(self._on_status_change)
        self._masks = MaskCollector(scheduler.policy)
        self._pipeline = pipeline
        self._tokenizer = tokenizer
        self._requests: dict[str, RequestState] = {}
        self._deltas: list[Delta] = []  # for the next `step` to return

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._deltas or self.inbox)

    def add(self, requests: Iterable[Request]) -> None:
        """Queues requests, which start at once if there is room."""
        now = time.monotonic()
        for request in requests:
            try:
                state = RequestState(request, self._tokenizer)
                self.scheduler.add(state.sequence, now)
                self._requests[request.id] = state
                self.meter.added(state.sequence, request, now)
                if self.speculator:
                    self.speculator.add(request, state.sequence)
                self._ask_for_mask(state)
            except HeadwayError as error:
                self._deltas.append(Delta(request.id, error=error))
        self.scheduler.refill()

    def abort(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            if state := self._requests.pop(request_id, None):
                self._deltas.append(state.abort())
                self.scheduler.finish(state.sequence, Status.ABORTED)
        self.scheduler.refill()

    def step(self) -> list[Delta]:
        """Schedules a step, runs it until it ends or pauses, and commits it if it has ended."""
        if self._pipeline.poll_state_loss():
            self._restart()
        active_steps = self._start_steps()
        # The engine is idle if no step can run until a grammar's mask arrives.
        is_idle = bool(self._masks.busy) and active_steps.next_of(active_steps.steps) is None
        for output in () if is_idle else self._run():
            if step := self.scheduler.unfinished_steps.get(output.step_id):
                self._apply(step, output)
        undrafted = self.speculator.undrafted if self.speculator else ()
        if any(sequence.awaits_mask for sequence in undrafted):
            self._draft_stepwise()  # first, so that the drafts get masks too
        if self._masks.busy:
            self._collect_masks(is_idle=is_idle and not self._deltas)
        # The stages can work while the deltas go out, but those do not wait for a draft model.
        if self._deltas and self._pipeline.is_remote and not undrafted:
            self._start_steps()
        deltas, self._deltas = self._deltas, []
        return deltas

    def trim_memory(self) -> bool:
        """Gives back the memory of a few free state slots, and returns whether there were any.

        Only for an engine with no work. A stage drops the step when it hears of a later one, so it
        never trims a slot that is in use again.
        """
        if (drafter := self.speculator and self.speculator.stepwise) and drafter.trim_memory():
            return True
        manager = self.scheduler.cache.slots
        if not (slots := manager and manager.pool.trim(TRIMMED_AT_ONCE)):
            return False
        step = ActiveStep(NAMED_PRIORITIES["bulk"], False, ())
        steps = ActiveSteps(PriorityClass.BULK, {_TRIM_STEP: step})
        self._pipeline.start([StepInput(_TRIM_STEP, ForwardBatch.trimming(slots), ())], steps)
        self._run()
        return True

    def read_inbox(self) -> None:
        requests, cancelled = self.inbox.take(self.scheduler.best_class)
        if cancelled:
            self.abort(cancelled)
        if requests:
            self.add(requests)
        while self.inbox.donations:
            self._donate(*self.inbox.donations.popleft())

    def _donate(self, request_id: str, priority: float) -> None:
        """Restarts a request at a better priority. The prefix cache has most of its tokens."""
        state = self._requests.get(request_id)
        if state and priority < state.request.urgency.priority:
            request, output = state.request, state.output
            self.scheduler.finish(state.sequence, Status.ABORTED)
            urgency = replace(request.urgency, priority=priority)
            self.add([replace(request, urgency=urgency, output=output)])

    def _start_steps(self) -> ActiveSteps:
        self.read_inbox()
        now = time.monotonic()
        for sequence in self.scheduler.expire(now):
            error = DeadlineExceeded("the deadline passed before the reply ended")
            self._deltas.append(Delta(self._requests.pop(sequence.id).request.id, error=error))
        self._draft_stepwise()
        steps = self.scheduler.plan(now, self._pipeline.depth)
        new_steps = [StepInput(step.id, self._batch(step), tuple(step.indices)) for step in steps]
        self._pipeline.start(new_steps, active_steps := self.scheduler.active_steps())
        return active_steps

    def _draft_stepwise(self) -> None:
        if self.speculator:
            best = self.scheduler.best_class
            self.speculator.draft_stepwise(lambda: bool(self.inbox.pause_word[0] < best))

    def _run(self) -> list[StepOutput]:
        began = time.monotonic()
        try:
            return self._pipeline.run()
        except HeadwayError as error:
            for state in list(self._requests.values()):
                self._fail(state.sequence, copy(error))
            return []
        finally:
            self.meter.device_clock += time.monotonic() - began

    def _restart(self) -> None:
        steps = self.scheduler.unfinished_steps.values()
        for sequence in [chunk.sequence for step in steps for chunk in step.chunks]:
            if error := self._requests[sequence.id].count_lost_step():
                self._fail(sequence, error)
        self.scheduler.restart()

    def _apply(self, step: ScheduledStep, output: StepOutput) -> None:
        states, now = [self._requests[chunk.sequence.id] for chunk in step.chunks], time.monotonic()
        applied = [
            state.apply_output(chunk, output.results[index])
            for state, chunk, index in zip(states, step.chunks, step.indices, strict=True)
        ]
        self.scheduler.commit(step, output.seconds, now, output.was_paused)
        if self.speculator:
            going_on = [bool(deltas) and not deltas[-1].is_last for deltas in applied]
            self.speculator.stepped(step, output, going_on)
        for state, deltas, chunk in zip(states, applied, step.chunks, strict=True):
            sequence = state.sequence
            self.meter.stepped(chunk, deltas, output, now)
            if sequence.awaits_mask:
                del deltas[-1]  # it goes out with the mask
                self._ask_for_mask(state)
                self._masks.planner.stepped(output.seconds)
            for delta in deltas:
                self._emit(sequence, delta)
        self.scheduler.refill()

    def _emit(self, sequence: Sequence, delta: Delta) -> None:
        self._deltas.append(delta)
        if delta.is_last:
            del self._requests[sequence.id]
            self.scheduler.finish(sequence, Status.FAILED if delta.error else Status.COMPLETED)

    def _ask_for_mask(self, state: RequestState) -> None:
        if state.sequence.awaits_mask and (matcher := state.request.matcher):
            bounds = self.speculator.bounds(state.sequence) if self.speculator else NO_DRAFTS
            self._masks.want(state.sequence, matcher, bounds)

    def _collect_masks(self, *, is_idle: bool) -> None:
        best, inbox = self.scheduler.best_class, self.inbox

        def is_interrupted() -> bool:
            return bool(inbox if is_idle else inbox.pause_word[0] < best)

        found = self._masks.collect(best, is_idle=is_idle, is_interrupted=is_interrupted)
        for sequence, mask in found.items():
            if isinstance(mask, HeadwayError):
                self._fail(sequence, mask)
                continue
            if self.speculator and (draft := mask.forced_draft()):
                self.speculator.adopt(sequence, draft)
            if delta := self._requests[sequence.id].apply_mask(mask):
                self._emit(sequence, delta)
        self.scheduler.refill()

    def _on_status_change(self, sequence: Sequence) -> None:
        self.meter.status_changed(sequence)
        if sequence.status not in (Status.RUNNING, Status.PREEMPTED):
            self._masks.forget(sequence)
            if self.speculator:
                self.speculator.forget(sequence)

    def _batch(self, step: ScheduledStep) -> ForwardBatch:
        # First, since the head's drafts may add to a sequence's pages.
        draft_requests = self.speculator.draft_requests(step) if self.speculator else ()
        states = [(self._requests[chunk.sequence.id], chunk) for chunk in step.chunks]
        samples = [state.samples(chunk) for state, chunk in states]
        scorings = [state.scoring(chunk) for state, chunk in states]
        batch = forward_batch(self.scheduler.cache, step.chunks, samples, scorings)
        batch.draft_requests = draft_requests
        return batch

    def _fail(self, sequence: Sequence, error: HeadwayError) -> None:
        self._emit(sequence, Delta(sequence.id, error=error))


@dataclass(slots=True)
class _MeteredRequest:
    stats: RequestStats
    stopwatch: Stopwatch
    is_resumed: bool
    """Whether another engine has counted its prompt and its first token."""
    last_token_at: float | None = None
    device_clock: float | None = None
    """The meter's `device_clock` when the request was last updated. None while it has no slot."""


class EngineMeter:
    """Counts an engine's tokens, and times its requests. Any thread may `read`.

    A request without a slot waits in the queue. A request with one waits for the device whenever
    the engine does, and whenever the engine runs a step that the request is not in.
    """

    def __init__(self, cache: KVCacheManager) -> None:
        self.device_clock = 0.0
        """The seconds that the engine has spent waiting for steps to run."""
        self._cache = cache
        self._stats = StatsTable()
        self._entries: dict[Sequence, _MeteredRequest] = {}

    def added(self, sequence: Sequence, request: Request, now: float) -> None:
        stats = self._stats.row(request.urgency.tenant, request.urgency.priority)
        stopwatch = request.stopwatch or Stopwatch()
        stopwatch.requeue(now)
        self._entries[sequence] = _MeteredRequest(stats, stopwatch, is_resumed=bool(request.output))

    def status_changed(self, sequence: Sequence) -> None:
        entry, now = self._entries[sequence], time.monotonic()
        if entry.device_clock is not None:
            entry.stopwatch.device += self.device_clock - entry.device_clock
            entry.device_clock = None
        if sequence.status is Status.RUNNING:
            entry.stopwatch.admit(now)
            entry.device_clock = self.device_clock
        elif sequence.status is Status.PREEMPTED:
            entry.stopwatch.requeue(now)
            entry.stats.preemptions += 1
        else:
            entry.stopwatch.stop(now)
            del self._entries[sequence]

    def stepped(
        self, chunk: ScheduledChunk, deltas: list[Delta], step: StepOutput, now: float
    ) -> None:
        """Tokens that come together share the time since the last, as a client's mean rate does."""
        entry = self._entries[sequence := chunk.sequence]
        if (waited := self.device_clock - (entry.device_clock or 0) - step.seconds) > 0:
            entry.stopwatch.device += waited
        entry.device_clock = self.device_clock
        stats = entry.stats
        stats.pauses += step.was_paused
        if chunk.drafts:
            stats.spec_decode_num_drafts += 1
            stats.spec_decode_num_draft_tokens += len(chunk.drafts)
            accepted = map(eq, chunk.drafts, (delta.token for delta in deltas))
            stats.spec_decode_num_accepted_tokens += sum(accepted)
        seconds_each = (now - (entry.last_token_at or now)) / max(1, len(deltas))
        for delta in deltas:
            if delta.error:
                return
            stats.output_tokens += delta.token is not None
            if entry.last_token_at:
                stats.between_tokens.observe(seconds_each)
            elif not entry.is_resumed:
                stats.first_token.observe(now - entry.stopwatch.asked_at)
                stats.prompt_tokens += sequence.prompt_len
                stats.cached_tokens += sequence.cached_tokens
            entry.last_token_at = now

    def read(self) -> StatsSnapshot:
        """The KV cache is as full as its fullest pool, which is what limits admission."""
        pool = min(self._cache.pools, key=lambda pool: pool.unheld / pool.size)
        total = self._cache.pool.size * self._cache.page_size
        used, idle = (total * pages // pool.size for pages in (pool.size - pool.unheld, pool.idle))
        return StatsSnapshot(self._stats.increments(), kv=KVCacheUsage(used, idle, total))
