"""Has a spool's lines answered, and records each answer."""

import asyncio
from contextlib import suppress
from functools import partial

from headway.exceptions import StorageError
from headway.jobs.meter import JobMeter
from headway.jobs.pauses import Pauses, back_off
from headway.jobs.records import Batch
from headway.jobs.results import LineResult
from headway.jobs.sending import Later, Sender
from headway.jobs.spool import Spool, SpooledLine

RECORD_SECONDS = 0.02
"""Results gather for this long, and are recorded together."""


class Answering:
    """A line counts against the job's appetite until it is recorded, so a full disk stops it."""

    def __init__(
        self, batch: Batch, spool: Spool, sender: Sender, pauses: Pauses, meter: JobMeter
    ) -> None:
        self._batch = batch
        self._spool = spool
        self._sender = sender
        self._pauses = pauses
        self._meter = meter
        self._unrecorded = 0
        self._recorded = asyncio.Event()
        self._results = asyncio.Queue[LineResult | None]()

    async def run(self) -> None:
        """Returns once all answers are recorded: every line's, or those that came before a halt."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._record())
            sending = group.create_task(self._send_all())
            sending.add_done_callback(lambda _: self._results.put_nowait(None))
            halt = group.create_task(self._pauses.halted.wait())
            await asyncio.wait([sending, halt], return_when=asyncio.FIRST_COMPLETED)
            sending.cancel()
            halt.cancel()

    async def _send_all(self) -> None:
        async with asyncio.TaskGroup() as group:
            line = None
            while page := await self._unanswered(line):
                for line in page:
                    while self._unrecorded >= self._sender.appetite(line):
                        self._recorded.clear()
                        await self._recorded.wait()
                    self._unrecorded += 1
                    group.create_task(self._answer(line))

    async def _unanswered(self, after: SpooledLine | None) -> list[SpooledLine]:
        read = partial(asyncio.to_thread, self._spool.unanswered, after)
        return await self._pauses.until_stored(read)

    async def _answer(self, line: SpooledLine) -> None:
        delays, cost = back_off(), self._spool.tally.mean_cost
        result = await self._sender.send(self._batch, line, cost)
        while isinstance(result, Later):
            self._pauses.begin("model_unavailable", result.cause)
            await asyncio.sleep(next(delays))
            result = await self._sender.resend(self._batch, line, cost, result)
        self._pauses.end("model_unavailable")
        self._results.put_nowait(result)

    async def _record(self) -> None:
        while first := await self._results.get():
            await asyncio.sleep(RECORD_SECONDS)
            others = [self._results.get_nowait() for _ in range(self._results.qsize())]
            results = [first, *filter(None, others)]
            write = partial(asyncio.to_thread, self._spool.record, results)
            with suppress(StorageError):  # the batch is ending, and these count as unanswered
                await self._pauses.until_halted(write)
                self._meter.recorded(self._batch, results)
            self._unrecorded -= len(results)
            self._recorded.set()
            if None in others:
                return
