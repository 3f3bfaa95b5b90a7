"""An engine on a thread of its own, for callers on one event loop."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from headway.engine.loading import LoadedModel
from headway.engine.messages import Delta, Request
from headway.exceptions import EngineError

logger = logging.getLogger("headway.llm.async_engine")


@dataclass(slots=True)
class _Mailbox:
    """What has come for one call of `generate`. It is unbounded, so no reader stalls the engine."""

    deltas: list[Delta] = field(default_factory=list)
    filled: asyncio.Event = field(default_factory=asyncio.Event)


class AsyncEngine:
    def __init__(self, loaded: LoadedModel) -> None:
        self.input_processor = loaded.input_processor
        self.description = loaded.description
        self.meter = loaded.core.meter
        self._core = loaded.core
        self._mailboxes: dict[str, _Mailbox] = {}  # by request; touched only on the loop
        self._loop: asyncio.AbstractEventLoop | None = None
        self._wake = threading.Event()
        self._stopped: str | None = None  # why, once it has
        self._thread = threading.Thread(target=self._serve, name="headway-engine", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return self._stopped is None

    async def generate(self, requests: Sequence[Request]) -> AsyncGenerator[list[Delta], None]:
        """Yields the deltas that have come since the last yield, until every request has ended.

        Raises the error of a request that fails. Leaving early aborts those that are unfinished.
        """
        self._loop = asyncio.get_running_loop()
        if self._stopped:
            raise EngineError(self._stopped)
        mailbox, unfinished = _Mailbox(), {request.id for request in requests}
        self._mailboxes.update(dict.fromkeys(unfinished, mailbox))
        try:
            self._core.inbox.submit(requests)
            self._wake.set()
            while unfinished:
                await mailbox.filled.wait()
                mailbox.filled.clear()
                deltas, mailbox.deltas = mailbox.deltas, []
                for index, delta in enumerate(deltas):
                    if delta.error:
                        if index:
                            yield deltas[:index]
                        raise delta.error
                    if delta.finish_reason:
                        unfinished.remove(delta.request_id)
                yield deltas
        finally:
            for request in requests:
                del self._mailboxes[request.id]
            if unfinished:
                self._core.inbox.cancel(unfinished)
                self._wake.set()

    def lift(self, request_ids: Sequence[str], priority: float) -> None:
        """Gives requests a better priority. Any thread may call it."""
        self._core.inbox.lift(request_ids, priority)

    def close(self) -> None:
        """Stops the engine after its current step. Unfinished requests get an `EngineError`."""
        self._stopped = self._stopped or "the engine has been shut down"
        self._wake.set()
        self._thread.join()

    def _serve(self) -> None:
        try:
            while not self._stopped:
                if not self._core.has_work:
                    self._wake.wait()
                    self._wake.clear()
                elif deltas := self._core.step():
                    self._post(deltas)
        except Exception as error:
            logger.exception("The engine failed")
            self._stopped = f"the engine failed: {error!r}"
        self._post(None)

    def _post(self, deltas: list[Delta] | None) -> None:
        """One message a step carries all streams. None says that no more will come."""
        if self._loop:
            with suppress(RuntimeError):  # the loop has closed, and its callers are gone
                self._loop.call_soon_threadsafe(self._deliver, deltas)

    def _deliver(self, deltas: list[Delta] | None) -> None:
        if deltas is None:
            deltas = [Delta(id, error=EngineError(self._stopped)) for id in self._mailboxes]
        for delta in deltas:
            if mailbox := self._mailboxes.get(delta.request_id):
                mailbox.deltas.append(delta)
                mailbox.filled.set()
