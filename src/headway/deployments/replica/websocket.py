"""A WebSocket's end in its replica.

The socket is one streaming call. The app's messages are the stream's items, and the client's are
posted to the call. The server posts only as much as the app has made room for by reading.
"""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.types import Message

from headway.runtime.api import duplex

ROOM = "headway.room"
"""The type of the message by which a replica lets the server post `size` more bytes."""
WINDOW_BYTES = 2**20
_OVERHEAD_BYTES = 2**12
"""What a message counts for beyond its data, which bounds the number of small ones too."""


def size_of(message: Message) -> int:
    return _OVERHEAD_BYTES + len(message.get("bytes") or message.get("text") or "")


class ReplicaSocket:
    """An app's `receive` and `send`. Make it in the socket's call."""

    def __init__(self, to_server: Callable[[list[Message]], Awaitable[None]]) -> None:
        self._to_server = to_server
        self._inbox = asyncio.Queue[Message]()
        self._inbox.put_nowait({"type": "websocket.connect"})
        self._room = WINDOW_BYTES  # that the server has not been told of
        self._is_closed = False
        events = asyncio.get_running_loop()
        duplex.listen(lambda message: events.call_soon_threadsafe(self._deliver, message))

    async def receive(self) -> Message:
        # Before the wait, so that a `receive` that is cancelled loses neither room nor a message.
        if (room := self._room) >= WINDOW_BYTES // 2:
            self._room = 0
            try:
                await self._to_server([{"type": ROOM, "size": room}])
            except asyncio.CancelledError:
                self._room += room
                raise
        message = await self._inbox.get()
        if message["type"] == "websocket.receive":
            self._room += size_of(message)
        return message

    async def send(self, message: Message) -> None:
        if self._is_closed:
            raise ConnectionResetError("the WebSocket is closed")  # ASGI asks for an `OSError`
        await self._to_server([message])

    def _deliver(self, message: Message) -> None:
        self._is_closed |= message["type"] == "websocket.disconnect"
        self._inbox.put_nowait(message)
