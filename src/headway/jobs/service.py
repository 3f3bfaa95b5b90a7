"""All of a server's batch jobs."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import Context

from headway.deployments.routing.table_cache import RoutingTableCache
from headway.exceptions import InvalidRequest, Overloaded, StorageError
from headway.hosting.catalogue import Catalogue
from headway.jobs.job import Job, JobContext, JobStats
from headway.jobs.pace import Pacer, Stopped
from headway.jobs.records import Batch, now
from headway.jobs.sending import LineSender
from headway.jobs.store import JobStore, ListPage
from headway.protocols.openai.batches import BatchBody, BatchesQuery, window_seconds
from headway.protocols.openai.errors import Conflict, NotFound
from headway.urgency import NAMED_PRIORITIES, Urgency

MAX_UNENDED = 256
"""The most unfinished batches on a server. Each keeps two files open."""
ASSURED_UNENDED = 4
"""How many unfinished batches a tenant may have, even beyond `MAX_UNENDED`."""
RECENTLY_ENDED = 100


class JobService:
    """Creates, resumes, lists and cancels jobs. Use it on one event loop, within `running`."""

    def __init__(self, store: JobStore, table_cache: RoutingTableCache) -> None:
        self.store = store
        sender = LineSender(Catalogue(table_cache))
        self._context = JobContext(store, table_cache, sender, self._must_yield)
        self._jobs: dict[str, Job] = {}
        self._ended = deque[Batch](maxlen=RECENTLY_ENDED)
        self._num_ended = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_stopping = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Resumes unfinished jobs, and suspends them after the block until the next start."""
        if self.store.is_open:
            ended, self._num_ended = await asyncio.to_thread(self.store.ended, RECENTLY_ENDED)
            self._ended += sorted(ended, key=lambda batch: batch.ended_at or 0, reverse=True)
            for batch in await asyncio.to_thread(self.store.unended):
                job = Job(batch, self._context)
                with suppress(StorageError):  # the job will pause, and say why
                    await job.open_spool()  # so that its counts never seem to go back
                self._start(job)
        try:
            yield
        finally:
            self._is_stopping = True
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await asyncio.to_thread(self.store.close)

    def stats(self) -> JobStats:
        return self._context.meter.read(job.batch for job in self._jobs.values())

    def recent(self) -> list[Batch]:
        """All tenants' batches: the unfinished, oldest first, then the latest that ended."""
        return [*(job.batch for job in self._jobs.values()), *self._ended]

    @property
    def num_older(self) -> int:
        """How many batches `recent` leaves out."""
        return self._num_ended - len(self._ended)

    def pacer(self) -> Pacer:
        return Pacer(self._must_yield)

    async def create(self, body: BatchBody, urgency: Urgency) -> Batch:
        """The job takes the tenant of `urgency`, and its priority if that is worse than bulk."""
        tenant = urgency.tenant
        file = await asyncio.to_thread(self.store.file, body.input_file_id, tenant, "input_file_id")
        if file.purpose != "batch":
            raise InvalidRequest(
                f"input_file_id must name a file with the purpose batch; got {file.purpose}",
                "input_file_id",
            )
        own = sum(job.batch.tenant == tenant for job in self._jobs.values())
        if len(self._jobs) >= MAX_UNENDED and own >= ASSURED_UNENDED:
            raise Overloaded(f"{MAX_UNENDED} batches are unfinished; wait for one, or cancel one")
        batch = Batch(
            tenant=tenant,
            priority=max(urgency.priority, NAMED_PRIORITIES["bulk"]),
            endpoint=body.endpoint,
            input_file_id=file.id,
            input_filename=file.filename,
            completion_window=body.completion_window,
            model=body.model,
            metadata=body.metadata,
            output_lifetime=expiry.seconds if (expiry := body.output_expires_after) else None,
            created_at=(created := now()),
            expires_at=created + window_seconds(body.completion_window),
        )
        await asyncio.to_thread(self.store.add_batch, batch)
        self._start(Job(batch, self._context))
        return batch

    async def batch(self, id: str, tenant: str) -> Batch:
        if (job := self._jobs.get(id)) and job.batch.tenant == tenant:
            return job.batch
        return await asyncio.to_thread(self.store.batch, id, tenant)

    async def batches(self, tenant: str, query: BatchesQuery) -> ListPage[Batch]:
        jobs = dict(self._jobs)
        stored, has_more = await asyncio.to_thread(self.store.batches, tenant, query)
        current = [jobs[each.id].batch if each.id in jobs else each for each in stored]
        return ListPage(current, has_more)

    async def cancel(self, id: str, tenant: str) -> Batch:
        if (job := self._jobs.get(id)) and job.batch.tenant == tenant:
            await job.cancel()
        batch = await self.batch(id, tenant)
        if batch.status not in ("cancelling", "cancelled"):
            raise Conflict(f"the batch is {batch.status}, so it cannot be cancelled")
        return batch

    async def cancel_for_admin(self, id: str) -> Batch:
        """Cancels any tenant's batch that `recent` lists."""
        for batch in self.recent():
            if batch.id == id:
                return await self.cancel(id, batch.tenant)
        raise NotFound(f"there is no recent batch {id!r:.100}", "batch_id")

    def _start(self, job: Job) -> None:
        async def run() -> None:
            await job.run()
            self._ended.appendleft(self._jobs.pop(job.batch.id).batch)
            self._num_ended += 1

        self._jobs[job.batch.id] = job
        self._tasks.add(task := asyncio.create_task(run(), context=Context()))
        task.add_done_callback(self._tasks.discard)

    def _must_yield(self) -> bool:
        if self._is_stopping:
            raise Stopped
        return self._context.table_cache.has_urgent_calls()
