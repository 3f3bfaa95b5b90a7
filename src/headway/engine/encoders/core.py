"""The encoder's step: take the turn, plan, run, apply."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from headway.backends.encoding import EncoderBackend, EncoderPass
from headway.backends.interface import Pause, is_due
from headway.device.turn import Turn
from headway.engine.encoders.input_processor import EncoderInputs
from headway.exceptions import EngineError
from headway.scheduling.tokens.batcher import Batcher, BatcherRequest, EncoderBatch
from headway.telemetry.stats import StatsSnapshot, StatsTable, Stopwatch
from headway.urgency import PriorityClass, Urgency


class EncoderCall(BatcherRequest):
    def __init__(
        self, inputs: EncoderInputs, urgency: Urgency, watch: Stopwatch | None = None
    ) -> None:
        super().__init__(urgency, inputs.lengths.tolist())
        self.reply = Future[NDArray[np.float32]]()
        # From here on a caller cannot cancel the future, so the engine can always settle it.
        self.reply.set_running_or_notify_cancel()
        self.watch = watch or Stopwatch()
        self.turn_clock = 0.0
        """The meter's own note."""
        self._inputs = inputs
        self._starts = [0, *accumulate(self.lengths)]
        self._outputs: list[NDArray[np.float32]] = []

    def part(self, span: range) -> EncoderInputs:
        rows = slice(self._starts[span.start], self._starts[span.stop])
        inputs = self._inputs
        lengths = inputs.lengths[span.start : span.stop]
        return EncoderInputs(inputs.tokens[rows], inputs.segments[rows], lengths)

    def take(self, outputs: NDArray[np.float32]) -> None:
        """Takes the rows of its next sequences."""
        self._outputs.append(outputs)

    def finish(self) -> None:
        outputs = np.concatenate(self._outputs)
        if np.isfinite(outputs).all():
            self.reply.set_result(outputs)
        else:
            self.reply.set_exception(
                EngineError("the model's output held NaN or infinity; its weights may be damaged")
            )


class EncoderMeter:
    """A call whose batch is not running waits for the device whenever the engine does, and
    otherwise in the queue. The engine's thread tells of turns and batches."""

    def __init__(self) -> None:
        self._sheet = StatsTable()
        self._turn_waits: tuple[float, float | None] = 0.0, None
        """The seconds of those that have ended, and when the present one began."""

    def submitted(self, call: EncoderCall) -> None:
        call.turn_clock = self._turn_clock(time.monotonic())

    def dropped(self, call: EncoderCall) -> None:
        self._admit(call, now := time.monotonic())
        call.watch.stop(now)

    @contextmanager
    def waiting_for_turn(self) -> Iterator[None]:
        self._turn_waits = self._turn_waits[0], time.monotonic()
        yield
        self._turn_waits = self._turn_clock(time.monotonic()), None

    def starting(self, batch: EncoderBatch[EncoderCall]) -> None:
        now = time.monotonic()
        for call in batch.spans:
            self._admit(call, now)

    def stopped(
        self, batch: EncoderBatch[EncoderCall], *, has_ended: bool, was_paused: bool
    ) -> None:
        now = time.monotonic()
        for call, span in batch.spans.items():
            row = self._sheet.row(call.urgency.tenant, call.urgency.priority)
            row.pauses += was_paused
            if has_ended:
                row.encoded_inputs += len(span)
                row.prompt_tokens += sum(call.lengths[span.start : span.stop])
            if has_ended and span.stop == len(call.lengths):
                call.watch.stop(now)
            elif call.watch.ended is None:
                call.watch.requeue(now)

    def read(self) -> StatsSnapshot:
        return StatsSnapshot(self._sheet.increments())

    def _admit(self, call: EncoderCall, now: float) -> None:
        clock = self._turn_clock(now)
        call.watch.admit(now, for_device=clock - call.turn_clock)
        call.turn_clock = clock

    def _turn_clock(self, now: float) -> float:
        seconds, since = self._turn_waits
        return seconds if since is None else seconds + now - since


@dataclass(slots=True)
class _Flight:
    """A batch that the backend has begun."""

    work: EncoderPass
    seconds: float = 0.0
    """Those that it has run for and the batcher has not been told of."""


class EncoderCore:
    """Runs calls on a backend, a batch at a time.

    One thread steps it. Any thread may use the other methods, even during a step. Whoever takes a
    call out of the batcher settles its reply, so that happens at most once.
    """

    def __init__(self, backend: EncoderBackend, batcher: Batcher[EncoderCall], turn: Turn) -> None:
        self.stopped: str | None = None
        """Why, once it has."""
        self.meter = EncoderMeter()
        self._backend = backend
        self._batcher = batcher
        self._turn = turn
        self._lock = Lock()  # guards the batcher, and is never held while layers run
        self._flights: dict[EncoderBatch[EncoderCall], _Flight] = {}

    def submit(self, call: EncoderCall) -> None:
        with self._lock:
            if self.stopped:
                raise EngineError(self.stopped)
            self.meter.submitted(call)
            self._batcher.add(call, time.monotonic())
            if call.urgency.priority_class < self._turn.pause_word[0]:
                self._turn.pause_word[0] = call.urgency.priority_class
        self._turn.wake()

    def cancel(self, call: EncoderCall) -> None:
        """Drops what is left of a call. Its reply is never settled."""
        with self._lock:
            self._batcher.remove(call)
        self.meter.dropped(call)
        self._turn.wake()  # the engine may be waiting for the device on this call's behalf

    def stop(self, reason: str) -> None:
        """Fails every call, now and from now on."""
        with self._lock:
            self.stopped = self.stopped or reason
            calls = list(self._batcher.jobs)
            for call in calls:
                self._batcher.remove(call)
        self._turn.wake()
        for call in calls:
            call.reply.set_exception(EngineError(self.stopped))

    def step(self) -> bool:
        """Runs one batch, or as much as comes before better work arrives. False if none waits."""
        with self._lock:
            self._turn.pause_word[0] = PriorityClass.BULK
            priority = self._batcher.best_priority
            wanted = self._batcher.unfinished.values()
            self._flights = {b: flight for b, flight in self._flights.items() if b in wanted}
        if priority is None:
            return False
        with self.meter.waiting_for_turn():
            has_turn = self._turn.take(priority)
        if not has_turn:
            return True
        try:
            # Planned only now, so that what came during the wait shares the batch.
            with self._lock:
                batch = self._batcher.plan(time.monotonic())
            ended = batch is not None and self._run(batch)
        finally:
            self._turn.release()
        if batch and ended:
            flight = self._flights.pop(batch)
            self._apply(batch, flight.work.results(), flight.seconds)
        return True

    def _run(self, batch: EncoderBatch[EncoderCall]) -> bool:
        """Returns False if the batch paused, or is a long one with more to run."""
        self.meter.starting(batch)
        started = time.perf_counter()
        if batch not in self._flights:
            self._flights[batch] = _Flight(self._begin(batch))
        flight = self._flights[batch]
        pause = (
            None if batch.is_starvation_step else Pause(self._turn.pause_word, batch.priority_class)
        )
        ended = flight.work.advance(pause)
        flight.seconds += time.perf_counter() - started
        was_paused = not ended and is_due(pause)
        self.meter.stopped(batch, has_ended=ended, was_paused=was_paused)
        if not (ended or was_paused):
            with self._lock:
                self._batcher.record(batch, flight.seconds, time.monotonic())
            flight.seconds = 0.0
        return ended

    def _begin(self, batch: EncoderBatch[EncoderCall]) -> EncoderPass:
        parts = [call.part(span) for call, span in batch.spans.items()]
        return self._backend.begin(
            np.concatenate([part.tokens for part in parts]),
            np.concatenate([part.segments for part in parts]),
            np.concatenate([part.lengths for part in parts]),
            batch.priority_class,
        )

    def _apply(
        self, batch: EncoderBatch[EncoderCall], outputs: NDArray[np.float32], seconds: float
    ) -> None:
        for call, span in batch.spans.items():
            call.take(outputs[: len(span)])
            outputs = outputs[len(span) :]
        with self._lock:
            ended = self._batcher.commit(batch, seconds, time.monotonic())
        for call in ended:
            call.finish()
