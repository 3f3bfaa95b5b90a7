"""A server's stored responses, read and written off the event loop in order of urgency."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from math import inf
from typing import TypeVar

from headway.exceptions import StorageError
from headway.hosting.semaphore import PrioritySemaphore
from headway.jobs.store import JobStore
from headway.protocols.parsing import MAX_BODY_BYTES_WITH_IMAGES
from headway.server.responses.database import LIFETIME_DAYS, ResponseDatabase, StoredConversation
from headway.urgency import PriorityClass, Urgency
from headway.validation.values import Json

logger = logging.getLogger("headway.serve")
T = TypeVar("T")

EXPIRY_SECONDS = 3600
"""How often expired responses are erased. They cannot be read from the moment they expire."""
_EXPIRED_AT_ONCE, _ITEMS_AT_ONCE = 16, 256
"""How many are erased or read in one step, for which an urgent request may have to wait."""


class _DatabaseThread:
    """Runs one piece of work on a database at a time, the most urgent first."""

    def __init__(self, database: ResponseDatabase) -> None:
        self._database = database
        self._semaphore = PrioritySemaphore(1)
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="headway-responses")

    async def run(self, work: Callable[[ResponseDatabase], T], urgency: Urgency) -> T:
        async with self._semaphore.hold(urgency):
            return await asyncio.wrap_future(self._executor.submit(work, self._database))

    async def run_if_exists(
        self, work: Callable[[ResponseDatabase], T], urgency: Urgency
    ) -> T | None:
        return await self.run(lambda each: work(each) if each.exists() else None, urgency)

    async def close(self) -> None:
        await self.run(ResponseDatabase.close, Urgency())
        self._executor.shutdown()


class ResponseStore:
    """Each method acts for the tenant of its `urgency`. Use it on one loop, within `running`.

    SQLite has one writer, and a commit cannot be interrupted. So what bulk requests store goes to
    a database of its own, on a thread of its own, which others use only to find what is there.
    """

    def __init__(self, jobs: JobStore) -> None:
        self._jobs = jobs
        self._folder_error: StorageError | None = None
        self._urgent = _DatabaseThread(ResponseDatabase(jobs, "urgent"))
        self._bulk = _DatabaseThread(ResponseDatabase(jobs, "bulk"))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        expiry = asyncio.create_task(self._keep_erasing_expired())
        try:
            yield
        finally:
            expiry.cancel()
            await asyncio.gather(self._urgent.close(), self._bulk.close())

    async def can_store(self, urgency: Urgency) -> bool:
        """False if the server has no data folder and cannot make one, as in a read-only container.

        Such a server still answers, since many clients ask to store what they never read again.
        Raises `StorageError` if the tenant has no room left, or the folder fails.
        """
        own, _ = self._threads(urgency)
        try:
            await own.run(lambda database: database.check_room(urgency.tenant), urgency)
        except StorageError as error:
            if self._jobs.is_open:
                raise
            if not self._folder_error:
                logger.warning("Responses are not stored, and say store: false: %s", error)
            self._folder_error = error
            return False
        return True

    async def add(self, inputs: Sequence[Json], response: Json, urgency: Urgency) -> None:
        """A response that was finished by its deadline is stored, however long that takes."""
        own, _ = self._threads(urgency)
        urgency = replace(urgency, deadline=None)
        await own.run(lambda database: database.add(urgency.tenant, inputs, response), urgency)

    async def response(self, id: str, urgency: Urgency) -> bytes | None:
        return await self._find(ResponseDatabase.response, id, urgency)

    async def conversation(self, id: str, urgency: Urgency) -> StoredConversation | None:
        return await self._find(ResponseDatabase.conversation, id, urgency)

    async def items(self, ids: Sequence[str], urgency: Urgency) -> dict[str, bytes]:
        """Those that exist, as JSON. It stops once they are more than a request may hold."""
        found: dict[str, bytes] = {}
        for thread in self._threads(urgency):
            missing = [id for id in ids if id not in found]
            for start in range(0, len(missing), _ITEMS_AT_ONCE):
                some = missing[start : start + _ITEMS_AT_ONCE]
                read = partial(ResponseDatabase.items, tenant=urgency.tenant, ids=some)
                found |= await thread.run_if_exists(read, urgency) or {}
                if sum(map(len, found.values())) > MAX_BODY_BYTES_WITH_IMAGES:
                    return found
        return found

    async def delete(self, id: str, urgency: Urgency) -> bool:
        return bool(await self._find(ResponseDatabase.delete, id, urgency))

    def not_found(self, kind: str, id: str) -> str:
        """An error's message. It is the same for another tenant's id as for an unknown one."""
        why = (
            "A response is stored only if its request has store: true, and is kept for "
            f"{LIFETIME_DAYS} days unless it is deleted."
        )
        if self._folder_error and not self._jobs.is_open:
            why = f"This server stores no responses: {self._folder_error}."
        return f"{kind} with id {id!r:.100} not found. {why}"

    async def _find(
        self, method: Callable[[ResponseDatabase, str, str], T], id: str, urgency: Urgency
    ) -> T | None:
        for thread in self._threads(urgency):
            if found := await thread.run_if_exists(
                lambda database: method(database, urgency.tenant, id), urgency
            ):
                return found
        return None

    def _threads(self, urgency: Urgency) -> tuple[_DatabaseThread, _DatabaseThread]:
        """The one that this work writes to, and the other."""
        is_bulk = urgency.priority_class is PriorityClass.BULK
        return (self._bulk, self._urgent) if is_bulk else (self._urgent, self._bulk)

    async def _keep_erasing_expired(self) -> None:
        while True:
            for thread in (self._urgent, self._bulk):
                try:
                    while await thread.run_if_exists(
                        lambda database: database.delete_expired(_EXPIRED_AT_ONCE), Urgency(inf)
                    ):
                        pass
                except StorageError as error:
                    logger.error("Expired responses could not be erased: %s", error)
            await asyncio.sleep(EXPIRY_SECONDS)
