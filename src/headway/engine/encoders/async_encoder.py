"""An encoder's engine, for callers on an event loop: its calls, statistics and step."""

import asyncio
import gc
import logging
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from headway.backends.encoding import EncoderBackend, EncoderPass, Vectors
from headway.backends.interface import Indices, Pause, is_due
from headway.checkpoints import EncoderCheckpoint
from headway.device.turn import SoleTurn, Turn
from headway.engine.encoders.input_processor import EncoderInputProcessor, EncoderInputs
from headway.exceptions import DeadlineExceeded, EngineError, InvalidRequest
from headway.scheduling.starvation import Starvation
from headway.scheduling.tokens.batcher import Batcher, BatcherRequest, EncoderBatch
from headway.scheduling.tokens.limits import SchedulerPolicy
from headway.telemetry.stats import StatsSnapshot, StatsTable, Stopwatch
from headway.urgency import PriorityClass, Urgency

logger = logging.getLogger("headway.encoders.async_encoder")
_DEADLINE_MESSAGE = "the deadline passed before the inputs were encoded"


class EncoderCall(BatcherRequest):
    """One caller's sequences, their outputs so far, and the future that gets them all."""

    def __init__(self, inputs: EncoderInputs, urgency: Urgency, stopwatch: Stopwatch) -> None:
        super().__init__(urgency, inputs.lengths.tolist())
        self.reply = Future[Vectors]()
        # From here on a caller cannot cancel the future, so the engine can always settle it.
        self.reply.set_running_or_notify_cancel()
        self.stopwatch = stopwatch
        self.turn_clock = 0.0
        """The meter's clock of device waits, as of this call's arrival or its last batch."""
        self._inputs = inputs
        self._starts = [0, *accumulate(self.lengths)]
        self.outputs: list[Vectors] = []

    def inputs_in(self, span: range) -> tuple[Indices, Indices, Indices]:
        """The tokens, segments and lengths of these sequences."""
        inputs, rows = self._inputs, slice(self._starts[span.start], self._starts[span.stop])
        return inputs.tokens[rows], inputs.segments[rows], inputs.lengths[span.start : span.stop]

    def finish(self) -> None:
        outputs = np.concatenate(self.outputs)
        if np.isfinite(outputs).all():
            self.reply.set_result(outputs)
        else:
            cause = "the model's output held NaN or infinity; its weights may be damaged"
            self.reply.set_exception(EngineError(cause))


class EncoderMeter:
    """Counts an encoder's inputs, and splits each call's wait between the device and the queue.

    While the engine waits for its turn, every call counts as waiting for the device. Any other time
    outside a running batch counts as queueing.
    """

    def __init__(self) -> None:
        self._stats = StatsTable()
        self._turn_waits: tuple[float, float | None] = 0.0, None
        """The total seconds of finished waits for a turn, and when the current wait began."""

    def submitted(self, call: EncoderCall) -> None:
        call.turn_clock = self._turn_clock(time.monotonic())

    def dropped(self, call: EncoderCall) -> None:
        self._admit(call, now := time.monotonic())
        call.stopwatch.stop(now)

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
            row = self._stats.row(call.urgency.tenant, call.urgency.priority)
            row.pauses += was_paused
            if has_ended:
                row.encoded_inputs += len(span)
                row.prompt_tokens += sum(call.lengths[span.start : span.stop])
            if has_ended and span.stop == len(call.lengths):
                call.stopwatch.stop(now)
            elif call.stopwatch.ended is None:
                call.stopwatch.requeue(now)

    def read(self) -> StatsSnapshot:
        return StatsSnapshot(self._stats.increments())

    def _admit(self, call: EncoderCall, now: float) -> None:
        clock = self._turn_clock(now)
        call.stopwatch.admit(now, for_device=clock - call.turn_clock)
        call.turn_clock = clock

    def _turn_clock(self, now: float) -> float:
        """A clock that runs only while the engine waits for its turn."""
        seconds, since = self._turn_waits
        return seconds if since is None else seconds + now - since


@dataclass(slots=True)
class _BatchProgress:
    encoder_pass: EncoderPass
    seconds: float = 0.0
    """Running time that has not yet been reported to the batcher."""


class AsyncEncoder:
    """An embedder or a reranker. A thread of its own runs the calls, a batch at a time.

    Whoever removes a call from the batcher settles its reply, so no reply is settled twice.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        turn: Turn | None = None,
        max_model_len: int | None = None,
        device: str = "cpu",
        int8: bool = False,
        threads: int | None = None,
        starvation_seconds: float = SchedulerPolicy.starvation_seconds,
        starvation_share: float = SchedulerPolicy.starvation_share,
    ) -> None:
        """Loads the model, which blocks. Raises a `HeadwayError` whose one line names the cause.

        `max_model_len` can lower the checkpoint's own limit. `device` is "cpu", "cuda" or "cuda:N".
        `int8` and `threads` are for the CPU.
        """
        checkpoint = EncoderCheckpoint.open(model)
        self.input_processor = input_processor = EncoderInputProcessor(checkpoint, max_model_len)
        kind, max_len = input_processor.kind, input_processor.max_model_len
        backend = create_backend(checkpoint, max_len, device, int8=int8, threads=threads, turn=turn)
        self._backend = backend
        self.description = f"{backend.description}, {kind}, up to {max_len:,} tokens"
        starvation = Starvation(starvation_seconds, starvation_share)
        self._batcher = Batcher[EncoderCall](backend.batch_tokens, starvation)
        self._lock = threading.Lock()  # guards the batcher, and is never held while layers run
        self._progress: dict[EncoderBatch[EncoderCall], _BatchProgress] = {}
        self._turn = turn or SoleTurn()
        self._stop_reason: str | None = None
        self.meter = EncoderMeter()
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name="headway-encoder", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return self._stop_reason is None

    async def encode(
        self, inputs: EncoderInputs, urgency: Urgency, stopwatch: Stopwatch | None = None
    ) -> Vectors:
        """A row for each sequence: an embedder's vector, or a reranker's logit.

        Raises `DeadlineExceeded` or `EngineError`. Cancelling drops what is left.
        """
        seconds = None if urgency.deadline is None else urgency.deadline - time.monotonic()
        if seconds is not None and seconds <= 0:
            raise DeadlineExceeded(_DEADLINE_MESSAGE)
        if not len(inputs.lengths):
            return np.empty((0, self.input_processor.dimensions), np.float32)
        call = EncoderCall(inputs, urgency, stopwatch or Stopwatch())
        # Inputs that were tokenised for another model could otherwise fail a whole batch.
        if (longest := max(call.lengths)) > (limit := self.input_processor.max_model_len):
            raise InvalidRequest(f"a sequence must have at most {limit} tokens; got {longest}")
        self._submit(call)
        try:
            # Enforced here, since the engine's thread may be waiting for the device.
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(call.reply)
        except TimeoutError:
            raise DeadlineExceeded(_DEADLINE_MESSAGE) from None
        finally:
            if not call.reply.done():
                with self._lock:
                    self._batcher.remove(call)
                self.meter.dropped(call)
                self._turn.wake()  # the engine may be waiting for the device on this call's behalf

    def close(self) -> None:
        """Stops the engine after its current batch. Unfinished calls get an `EngineError`."""
        self._stop("the engine has been shut down")
        self._wake.set()
        self._thread.join()

    def _submit(self, call: EncoderCall) -> None:
        with self._lock:
            if self._stop_reason:
                raise EngineError(self._stop_reason)
            self.meter.submitted(call)
            self._batcher.add(call, time.monotonic())
            if call.urgency.priority_class < self._turn.pause_word[0]:
                self._turn.pause_word[0] = call.urgency.priority_class
        self._turn.wake()
        self._wake.set()

    def _stop(self, reason: str) -> None:
        """Fails every call, now and from now on."""
        with self._lock:
            self._stop_reason = self._stop_reason or reason
            calls = list(self._batcher.requests)
            for call in calls:
                self._batcher.remove(call)
        self._turn.wake()
        for call in calls:
            call.reply.set_exception(EngineError(self._stop_reason))

    def _run_loop(self) -> None:
        try:
            while self.healthy:
                if not self._step():
                    self._wake.wait()
                    self._wake.clear()
        except Exception as error:
            logger.exception("The encoder failed")
            self._stop(f"the engine failed: {error!r}")

    def _step(self) -> bool:
        """Runs one batch, or as much as comes before more urgent work. False if no call waits."""
        with self._lock:
            self._turn.pause_word[0] = PriorityClass.BULK
            priority = self._batcher.best_priority
            wanted = self._batcher.unfinished.values()
            self._progress = {b: progress for b, progress in self._progress.items() if b in wanted}
        if priority is None:
            return False
        with self.meter.waiting_for_turn():
            has_turn = self._turn.take(priority)
        if not has_turn:
            return True
        try:
            # Planned only now, so that calls that arrived during the wait share the batch.
            with self._lock:
                batch = self._batcher.plan(time.monotonic())
            ended = batch is not None and self._run(batch)
        finally:
            self._turn.release()
        if batch and ended:
            self._apply(batch, self._progress.pop(batch))
        return True

    def _run(self, batch: EncoderBatch[EncoderCall]) -> bool:
        """Returns False if the batch paused, or is a long one with more to run."""
        self.meter.starting(batch)
        started = time.perf_counter()
        if batch not in self._progress:
            self._progress[batch] = _BatchProgress(self._begin(batch))
        progress = self._progress[batch]
        word = self._turn.pause_word
        pause = None if batch.is_starvation_step else Pause(word, batch.priority_class)
        ended = progress.encoder_pass.advance(pause)
        progress.seconds += time.perf_counter() - started
        was_paused = not ended and is_due(pause)
        self.meter.stopped(batch, has_ended=ended, was_paused=was_paused)
        if not (ended or was_paused):
            with self._lock:
                self._batcher.record(batch, progress.seconds, time.monotonic())
            progress.seconds = 0.0
        return ended

    def _begin(self, batch: EncoderBatch[EncoderCall]) -> EncoderPass:
        parts = [call.inputs_in(span) for call, span in batch.spans.items()]
        tokens, segments, lengths = map(np.concatenate, zip(*parts, strict=True))
        return self._backend.begin(tokens, segments, lengths, batch.priority_class)

    def _apply(self, batch: EncoderBatch[EncoderCall], progress: _BatchProgress) -> None:
        outputs = progress.encoder_pass.results()
        for call, span in batch.spans.items():
            call.outputs.append(outputs[: len(span)])
            outputs = outputs[len(span) :]
        with self._lock:
            ended = self._batcher.commit(batch, progress.seconds, time.monotonic())
        for call in ended:
            call.finish()


def create_backend(
    checkpoint: EncoderCheckpoint,
    max_model_len: int,
    device: str,
    *,
    int8: bool,
    threads: int | None = None,
    turn: Turn | None = None,
) -> EncoderBackend:
    if device == "cpu":
        from headway.backends.cpu import CpuEncoder

        return CpuEncoder(checkpoint, max_model_len, int8=int8, threads=threads, turn=turn)

    assert not int8, "the options refuse it on a GPU"
    from headway.backends.torch.blocks import KernelError, require_plain
    from headway.backends.torch.device import open_device
    from headway.backends.torch.encoder import create_encoder

    gpu = open_device(device)
    try:
        return create_encoder(checkpoint, max_model_len, gpu, plain=False)
    except KernelError as error:
        require_plain(checkpoint.spec)
        logging.getLogger("headway.encoders.loading").warning(
            "The %s runs on plain torch, which is slower: %s.", checkpoint.kind, str(error)
        )
    gc.collect()  # the first backend's tensors are in cycles
    return create_encoder(checkpoint, max_model_len, gpu, plain=True)
