"""An engine on a thread of its own, for callers on one event loop."""

import asyncio
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from headway.engine.loading import LoadedModel
from headway.engine.messages import Delta, Request
from headway.exceptions import EngineError

logger = logging.getLogger("headway.llm.async_engine")

TRIM_AFTER_SECONDS = 10.0
"""An engine that is idle for this long gives back the memory that its last burst needed."""


class DeltaCollector:
    """Buffers the deltas of requests that were submitted together.

    The buffer is unbounded, so that a slow reader never stalls the engine.
    """

    def __init__(self, requests: Sequence[Request]) -> None:
        self.unfinished = {request.id for request in requests}
        self._deltas: list[Delta] = []
        self._filled = asyncio.Event()

    def put(self, delta: Delta) -> None:
        self._deltas.append(delta)
        self._filled.set()

    async def get(self) -> list[Delta]:
        """Waits for the deltas that have come since the last call. Empty once all have finished.

        Raises the error of a request that failed, after returning the deltas before it.
        """
        if not self.unfinished:
            return []
        if not self._deltas:
            self._filled.clear()
            await self._filled.wait()
        deltas, self._deltas = self._deltas, []
        for index, delta in enumerate(deltas):
            if delta.error:
                if not index:
                    raise delta.error
                self._deltas = [delta]
                return deltas[:index]
            if delta.finish_reason:
                self.unfinished.remove(delta.request_id)
        return deltas


class AsyncEngine:
    """Runs `EngineCore.step` in a loop, and hands each step's deltas to the event loop at once."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.input_processor = loaded.input_processor
        self.description = loaded.description
        self.meter = loaded.core.meter
        self._core = loaded.core
        self._collectors: dict[str, DeltaCollector] = {}  # by request; used only on the event loop
        self._loop: asyncio.AbstractEventLoop | None = None
        self._wake = threading.Event()
        self._stop_reason: str | None = None
        self._thread = threading.Thread(target=self._busy_loop, name="headway-engine", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return self._stop_reason is None

    @contextmanager
    def submit(self, requests: Sequence[Request]) -> Iterator[DeltaCollector]:
        """Starts the requests. Leaving the block aborts those that are unfinished."""
        self._loop = asyncio.get_running_loop()
        if self._stop_reason:
            raise EngineError(self._stop_reason)
        collector = DeltaCollector(requests)
        self._collectors.update(dict.fromkeys(collector.unfinished, collector))
        try:
            self._core.inbox.submit(requests)
            self._wake.set()
            yield collector
        finally:
            for request in requests:
                del self._collectors[request.id]
            if collector.unfinished:
                self._core.inbox.cancel(collector.unfinished)
                self._wake.set()

    def donate(self, request_ids: Sequence[str], priority: float) -> None:
        """Gives requests a better priority. Any thread may call it."""
        self._core.inbox.donate(request_ids, priority)

    def close(self) -> None:
        """Stops the engine after its current step. Unfinished requests get an `EngineError`."""
        self._stop_reason = self._stop_reason or "the engine has been shut down"
        self._wake.set()
        self._thread.join()

    def _busy_loop(self) -> None:
        try:
            while not self._stop_reason:
                if not self._core.has_work:
                    self._wait_for_work()
                elif deltas := self._core.step():
                    self._post(deltas)
        except Exception as error:
            logger.exception("The engine failed")
            self._stop_reason = f"the engine failed: {error!r}"
        self._post(None)

    def _wait_for_work(self) -> None:
        self._wake.wait(TRIM_AFTER_SECONDS)
        while not self._wake.is_set() and self._core.trim_memory():
            pass
        self._wake.wait()
        self._wake.clear()

    def _post(self, deltas: list[Delta] | None) -> None:
        """Wakes the event loop once a step, for all streams. None means the engine has stopped."""
        if self._loop:
            with suppress(RuntimeError):  # the loop has closed, and its callers are gone
                self._loop.call_soon_threadsafe(self._deliver, deltas)

    def _deliver(self, deltas: list[Delta] | None) -> None:
        if deltas is None:
            deltas = [Delta(id, error=EngineError(self._stop_reason)) for id in self._collectors]
        for delta in deltas:
            if collector := self._collectors.get(delta.request_id):
                collector.put(delta)
