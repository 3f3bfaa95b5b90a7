"""Runs one batch to its end, resuming from whatever status was stored and pausing at faults."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from headway.deployments.routing.table_cache import RoutingTableCache
from headway.exceptions import StorageError
from headway.hosting.catalogue import Catalogue
from headway.jobs.pace import Pacer
from headway.jobs.records import ENDED, Batch, BatchStatus, File, LineResult, Problem, now
from headway.jobs.sending import LineSender, RetryLater
from headway.jobs.spool import Spool, SpooledLine, make_files
from headway.jobs.store import JobStore
from headway.jobs.validation import InvalidBatchInput, validate
from headway.protocols.routes import METHODS, ROUTES
from headway.telemetry.stats import TenantLabels

T = TypeVar("T")
logger = logging.getLogger("headway.serve")
RECORD_SECONDS = 0.02
"""Results gather for this long, and are recorded together."""

LOG_SECONDS = 60
"""The least time between warnings of one kind: a pause can begin many times a second."""


@dataclass
class JobStats:
    """Job metrics by tenant. Ended jobs and lines are counted from the server's start."""

    unended: Counter[tuple[str, BatchStatus]] = field(default_factory=Counter)
    paused: Counter[str] = field(default_factory=Counter)
    lines_left: Counter[str] = field(default_factory=Counter)
    ended: Counter[tuple[str, BatchStatus]] = field(default_factory=Counter)
    lines: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By tenant and outcome: "completed" or "failed"."""


class JobMeter:
    def __init__(self) -> None:
        self._tenants = TenantLabels()
        self._totals = JobStats()

    def recorded(self, batch: Batch, results: list[LineResult]) -> None:
        tenant, failed = self._tenants.label(batch.tenant), sum(r.tally.failed for r in results)
        self._totals.lines[tenant, "completed"] += len(results) - failed
        self._totals.lines[tenant, "failed"] += failed

    def ended(self, batch: Batch) -> None:
        self._totals.ended[self._tenants.label(batch.tenant), batch.status] += 1

    def read(self, batches: Iterable[Batch]) -> JobStats:
        stats = deepcopy(self._totals)
        for batch in batches:
            if not batch.has_ended:
                tenant, tally = self._tenants.label(batch.tenant), batch.tally
                stats.unended[tenant, batch.status] += 1
                stats.paused[tenant] += bool(batch.problems)
                stats.lines_left[tenant] += tally.total - tally.completed - tally.failed
        return stats


@dataclass(frozen=True)
class JobContext:
    """What all jobs share."""

    store: JobStore
    table_cache: RoutingTableCache
    sender: LineSender
    must_yield: Callable[[], bool]
    file_passes: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))
    """Limits the passes over whole files, so that threads stay free for short operations."""
    meter: JobMeter = field(default_factory=JobMeter)


def back_off() -> Iterator[float]:
    seconds = 0.25
    while True:
        yield seconds
        seconds = min(2 * seconds, 8)


class PauseState:
    """The causes for which one job is paused, by error code."""

    def __init__(self, batch_id: str) -> None:
        self.halted = asyncio.Event()
        """Set once the batch has been cancelled, or its window has ended."""
        self._batch_id = batch_id
        self._causes: dict[str, str] = {}
        self._quiet_until: dict[str, float] = {}

    @property
    def problems(self) -> tuple[Problem, ...]:
        return tuple(Problem(code, message) for code, message in self._causes.items())

    def begin(self, code: str, cause: str) -> None:
        message = f"paused: {cause}. It goes on by itself once that is mended."
        now = time.monotonic()
        if code not in self._causes and now >= self._quiet_until.get(code, now):
            self._quiet_until[code] = now + LOG_SECONDS
            logger.warning("The batch %s is %s", self._batch_id, message)
        self._causes[code] = message

    def end(self, code: str) -> None:
        self._causes.pop(code, None)

    async def retry_storage(
        self, attempt: Callable[[], Awaitable[T]], *, can_halt: bool = False
    ) -> T:
        """Retries `attempt` until it raises no `StorageError`. The job is paused meanwhile.

        `can_halt` is for work that a batch can end without: once halted, the error is raised.
        """
        delays, has_failed = back_off(), False
        try:
            while True:
                try:
                    return await attempt()
                except StorageError as error:
                    if can_halt and self.halted.is_set():
                        raise
                    has_failed = True
                    self.begin("storage_error", str(error))
                with suppress(TimeoutError):
                    async with asyncio.timeout(next(delays)):
                        await (self.halted.wait() if can_halt else asyncio.Future())
        finally:
            if has_failed:
                self.end("storage_error")


class Job:
    """Runs one batch: validates its input, sends its lines, and writes its output files."""

    def __init__(self, batch: Batch, context: JobContext) -> None:
        self._batch = batch
        self._context = context
        self._folder = context.store.folder
        self._pauses = PauseState(batch.id)
        self._spool: Spool | None = None
        self._saving = asyncio.Lock()

    @property
    def batch(self) -> Batch:
        """The stored batch, with its current counts and the causes of any pause."""
        if self._batch.has_ended:
            return self._batch
        tally = self._spool.tally if self._spool else self._batch.tally
        return replace(self._batch, tally=tally, problems=self._pauses.problems)

    async def open_spool(self) -> None:
        if self._batch.in_progress_at and not self._spool:
            self._spool = await asyncio.to_thread(Spool, self._folder, self._batch.id)

    async def run(self) -> None:
        """Returns once the batch has ended. An unexpected error only pauses the job."""
        halt, seconds = self._pauses.halted.set, self._batch.expires_at - time.time()
        expiry = asyncio.get_running_loop().call_later(max(0, seconds), halt)
        if self._batch.status == "cancelling" or seconds <= 0:
            halt()
        delays, has_failed = back_off(), False
        try:
            while not self._batch.has_ended:
                try:
                    await self._run_remaining_phases()
                except Exception as error:
                    if not has_failed:
                        logger.exception("The batch %s met an unexpected error.", self._batch.id)
                    has_failed = True
                    self._pauses.begin("server_error", f"the server failed ({error!r:.200})")
                    await asyncio.sleep(next(delays))
                    self._pauses.end("server_error")
        finally:
            expiry.cancel()
            await self._close_spool()
        await self._release(self._context.store.release_spool, self._batch.id)

    async def cancel(self) -> None:
        async with self._saving:
            if self._batch.status in ("validating", "in_progress"):
                await self._save(status="cancelling", cancelling_at=now())
                self._pauses.halted.set()

    async def _run_remaining_phases(self) -> None:
        if self._batch.in_progress_at is None:
            await self._validate()
            await self._release(self._context.store.release_input, self._batch.input_file_id)
        if not self._batch.has_ended:
            await self._pauses.retry_storage(self.open_spool)
            assert self._spool
            await self._answer(self._spool)
            await self._finish(self._spool)

    async def _validate(self) -> None:
        kind = ROUTES[METHODS[self._batch.endpoint]].kind
        catalogue = Catalogue(self._context.table_cache)  # used only by the validating thread

        def find_model(name: str | None) -> str:
            return str(catalogue.model(self._batch.model or name, kind).card["id"])

        work = partial(validate, self._batch, self._folder, find_model)
        try:
            model = await self._pass_over_file(work, can_halt=True)
        except InvalidBatchInput as error:
            await self._advance("failed", problems=error.problems)
        except StorageError:  # no line has run, so there is nothing to keep
            await self._advance("cancelled" if self._batch.status == "cancelling" else "expired")
        else:
            await self._advance("in_progress", model=model)

    async def _answer(self, spool: Spool) -> None:
        if self._batch.status == "in_progress" and not self._pauses.halted.is_set():
            await LineRunner(self._batch, spool, self._pauses, self._context).run()
        self._pauses.end("model_unavailable")

    async def _finish(self, spool: Spool) -> None:
        tally = spool.tally
        if self._batch.status == "in_progress":
            await self._advance("finalizing")
        left = tally.total - tally.completed - tally.failed
        ending: BatchStatus = "expired" if left else "completed"
        if self._batch.status == "cancelling":
            ending = "cancelled"
        work = partial(make_files, self._batch, ending, spool, self._folder)
        files = await self._pass_over_file(work)
        await self._close_spool()  # a reader of the output files may have to open it
        await self._advance(
            ending,
            list(files.values()),
            tally=replace(tally, failed=tally.failed + left, unanswered=left),
            **{f"{kind}_file_id": file.id for kind, file in files.items()},
        )

    async def _close_spool(self) -> None:
        if spool := self._spool:
            self._spool, self._batch = None, replace(self._batch, tally=spool.tally)
            await asyncio.to_thread(spool.close)

    async def _release(self, release: Callable[[str], None], id: str) -> None:
        await self._pauses.retry_storage(partial(asyncio.to_thread, release, id))

    async def _pass_over_file(self, work: Callable[[Pacer], T], *, can_halt: bool = False) -> T:
        async def attempt() -> T:
            async with self._context.file_passes:
                return await asyncio.to_thread(work, Pacer(self._context.must_yield))

        return await self._pauses.retry_storage(attempt, can_halt=can_halt)

    async def _advance(
        self, status: BatchStatus, outputs: Sequence[File] = (), **changes: Any
    ) -> None:
        """Stores the new status, except that "cancelling" gives way only to a final one."""

        async def attempt() -> None:
            async with self._saving:
                stays = self._batch.status == "cancelling" and status not in ENDED
                stamp = {f"{status}_at": now(), "status": "cancelling" if stays else status}
                await self._save(outputs, **changes, **stamp)

        await self._pauses.retry_storage(attempt)

    async def _save(self, outputs: Sequence[File] = (), **changes: Any) -> None:
        batch = replace(self._batch, **changes)
        await asyncio.to_thread(self._context.store.save_batch, batch, outputs)
        self._batch = batch
        if batch.has_ended:
            self._context.meter.ended(batch)


class LineRunner:
    """Sends a spool's unanswered lines to their models, and records the results.

    A line counts as in flight until its result is recorded, so a full disk stops the sending.
    """

    def __init__(self, batch: Batch, spool: Spool, pauses: PauseState, context: JobContext) -> None:
        self._batch = batch
        self._spool = spool
        self._pauses = pauses
        self._sender = context.sender
        self._meter = context.meter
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
                    while self._unrecorded >= self._sender.max_in_flight(line):
                        self._recorded.clear()
                        await self._recorded.wait()
                    self._unrecorded += 1
                    group.create_task(self._answer(line))

    async def _unanswered(self, after: SpooledLine | None) -> list[SpooledLine]:
        read = partial(asyncio.to_thread, self._spool.unanswered, after)
        return await self._pauses.retry_storage(read)

    async def _answer(self, line: SpooledLine) -> None:
        delays, cost = back_off(), self._spool.tally.mean_cost
        result = await self._sender.send(self._batch, line, cost)
        while isinstance(result, RetryLater):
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
                await self._pauses.retry_storage(write, can_halt=True)
                self._meter.recorded(self._batch, results)
            self._unrecorded -= len(results)
            self._recorded.set()
            if None in others:
                return
