"""Counts an encoder's inputs, and times its calls."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from headway.engine.encoders.call import EncoderCall
from headway.scheduling.tokens.batcher import EncoderBatch
from headway.telemetry.stats import StatsSnapshot, StatsTable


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
