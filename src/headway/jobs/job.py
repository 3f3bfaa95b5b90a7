"""One batch's life, from wherever it had come to."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from headway.deployments.routing.table_cache import RoutingTableCache
from headway.exceptions import StorageError
from headway.hosting.catalogue import Catalogue
from headway.jobs.answering import Answering
from headway.jobs.checking import Malformed, check
from headway.jobs.meter import JobMeter
from headway.jobs.output import make_files
from headway.jobs.pace import Pace
from headway.jobs.pauses import Pauses, back_off
from headway.jobs.records import Batch, File, Status, now
from headway.jobs.sending import Sender
from headway.jobs.spool import Spool
from headway.jobs.store import JobStore
from headway.protocols.routes import METHODS, ROUTES

T = TypeVar("T")
logger = logging.getLogger("headway.serve")


@dataclass(frozen=True)
class Workshop:
    """What all jobs share."""

    store: JobStore
    directory: RoutingTableCache
    sender: Sender
    must_yield: Callable[[], bool]
    long_work: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))
    """Passes over whole files must leave threads for the short work."""
    meter: JobMeter = field(default_factory=JobMeter)


class Job:
    def __init__(self, batch: Batch, shop: Workshop) -> None:
        self._batch = batch
        self._shop = shop
        self._folder = shop.store.folder
        self._pauses = Pauses(batch.id)
        self._spool: Spool | None = None
        self._saving = asyncio.Lock()

    @property
    def batch(self) -> Batch:
        """As it is now."""
        if self._batch.has_ended:
            return self._batch
        tally = self._spool.tally if self._spool else self._batch.tally
        return replace(self._batch, tally=tally, problems=self._pauses.problems)

    async def open_spool(self) -> None:
        if self._batch.in_progress_at and not self._spool:
            self._spool = await asyncio.to_thread(Spool, self._folder, self._batch.id)

    async def run(self) -> None:
        """Returns once the batch has ended. A fault of the server's own only pauses it."""
        halt, seconds = self._pauses.halted.set, self._batch.expires_at - time.time()
        expiry = asyncio.get_running_loop().call_later(max(0, seconds), halt)
        if self._batch.status == "cancelling" or seconds <= 0:
            halt()
        delays, has_failed = back_off(), False
        try:
            while not self._batch.has_ended:
                try:
                    await self._go_on()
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
        await self._release(self._shop.store.release_spool, self._batch.id)

    async def cancel(self) -> None:
        async with self._saving:
            if self._batch.status in ("validating", "in_progress"):
                await self._save(status="cancelling", cancelling_at=now())
                self._pauses.halted.set()

    async def _go_on(self) -> None:
        if self._batch.in_progress_at is None:
            await self._check()
            await self._release(self._shop.store.release_input, self._batch.input_file_id)
        if not self._batch.has_ended:
            await self._pauses.until_stored(self.open_spool)
            assert self._spool
            await self._answer(self._spool)
            await self._finish(self._spool)

    async def _check(self) -> None:
        kind = ROUTES[METHODS[self._batch.endpoint]].kind
        catalogue = Catalogue(self._shop.directory)  # for the checking thread alone

        def find_model(name: str | None) -> str:
            return str(catalogue.model(self._batch.model or name, kind).card["id"])

        work = partial(check, self._batch, self._folder, find_model)
        try:
            model = await self._pauses.until_halted(partial(self._long, work))
        except Malformed as error:
            await self._advance("failed", problems=error.problems)
        except StorageError:  # no line has run, so there is nothing to keep
            await self._advance("cancelled" if self._batch.status == "cancelling" else "expired")
        else:
            await self._advance("in_progress", model=model)

    async def _answer(self, spool: Spool) -> None:
        if self._batch.status == "in_progress" and not self._pauses.halted.is_set():
            shop = self._shop
            await Answering(self._batch, spool, shop.sender, self._pauses, shop.meter).run()
        self._pauses.end("model_unavailable")

    async def _finish(self, spool: Spool) -> None:
        tally = spool.tally
        if self._batch.status == "in_progress":
            await self._advance("finalizing")
        left = tally.total - tally.completed - tally.failed
        ending: Status = "expired" if left else "completed"
        if self._batch.status == "cancelling":
            ending = "cancelled"
        work = partial(make_files, self._batch, ending, spool, self._folder)
        files = await self._pauses.until_stored(partial(self._long, work))
        await self._close_spool()  # since a reader of the files may have to open it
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
        await self._pauses.until_stored(partial(asyncio.to_thread, release, id))

    async def _long(self, work: Callable[[Pace], T]) -> T:
        async with self._shop.long_work:
            return await asyncio.to_thread(work, Pace(self._shop.must_yield))

    async def _advance(self, status: Status, outputs: Sequence[File] = (), **changes: Any) -> None:
        """A batch that is being cancelled keeps that status until it ends."""

        async def attempt() -> None:
            async with self._saving:
                stays = self._batch.status == "cancelling" and status in _ON_THE_WAY
                stamp = {f"{status}_at": now(), "status": "cancelling" if stays else status}
                await self._save(outputs, **changes, **stamp)

        await self._pauses.until_stored(attempt)

    async def _save(self, outputs: Sequence[File] = (), **changes: Any) -> None:
        batch = replace(self._batch, **changes)
        await asyncio.to_thread(self._shop.store.save_batch, batch, outputs)
        self._batch = batch
        if batch.has_ended:
            self._shop.meter.ended(batch)


_ON_THE_WAY = ("in_progress", "finalizing")
