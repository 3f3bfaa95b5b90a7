"""An HTTP connection that gives up on a client that has stopped reading."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from headway.server.tracking import REQUEST_ID, new_request_id


class Connection(HttpToolsProtocol):
    """The watch starts only when the write buffer is full, so a flowing stream pays nothing."""

    stall_seconds = 30.0
    _stall_check: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_watching()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_watching()

    def send_400_response(self, msg: str) -> None:
        """What is not HTTP never reaches the application, which gives other replies their ids."""
        shared = self.server_state.default_headers
        self.server_state.default_headers = [*shared, (REQUEST_ID, new_request_id())]
        try:
            super().send_400_response(msg)
        finally:
            self.server_state.default_headers = shared

    def _watch(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._stall_check = self.loop.call_later(self.stall_seconds, self._check_progress, unsent)

    def _check_progress(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._watch()
        else:
            self.transport.abort()  # the request sees a disconnect, and frees its slot

    def _stop_watching(self) -> None:
        if self._stall_check is not None:
            self._stall_check.cancel()
