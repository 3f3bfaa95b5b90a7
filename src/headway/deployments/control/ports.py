"""How far the processes that answer HTTP have followed the controller's table."""

import asyncio
import logging
from contextlib import suppress

logger = logging.getLogger("headway.serve")

PATIENCE_SECONDS = 10
"""A server that is killed cannot say so, and holds up one change for this long."""


class Ports:
    def __init__(self) -> None:
        self._versions: dict[str, int] = {}  # of the table that each is known to have
        self._changed = asyncio.Event()

    def hear(self, port: str, version: int | None) -> None:
        """None says that it has closed."""
        if version is None:
            self._versions.pop(port, None)
        else:
            self._versions[port] = version
        self._changed.set()
        self._changed = asyncio.Event()

    async def until_all_have(self, version: int) -> None:
        """One that stays behind is not waited for again until it is next heard."""
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                while self._behind(version):
                    await self._changed.wait()
        for port in self._behind(version):
            del self._versions[port]
            logger.warning("The server in %s has not taken up a change; it may have ended.", port)

    def _behind(self, version: int) -> list[str]:
        return [port for port, known in self._versions.items() if known < version]
