"""Relays a WebSocket between its client and the replica that answers it."""

import asyncio
from contextlib import suppress

from starlette import status
from starlette.types import Message, Receive, Send
from starlette.websockets import WebSocketDisconnect

from headway.deployments.replica.websocket import ROOM, size_of
from headway.deployments.routing.handle import DeploymentResponseGenerator
from headway.exceptions import ReplicaDiedError
from headway.runtime.api import duplex
from headway.server.replies import error_reply


class SocketRelay:
    """Neither side can outrun the other: the client's messages wait in its socket until the
    replica has room, and the call's stream waits while the client does not read."""

    def __init__(self, call: DeploymentResponseGenerator, receive: Receive, send: Send) -> None:
        self._call, self._receive, self._send = call, receive, send
        self._room = 0
        self._has_room = asyncio.Event()
        self._has_answered = False  # the handshake
        self._is_closed = False

    async def run(self) -> None:
        """An error before the handshake's answer is raised, so that it gets a status."""
        posting = asyncio.create_task(self._to_replica())
        code = status.WS_1000_NORMAL_CLOSURE
        try:
            async for messages in self._call:
                for message in messages:
                    await self._to_client(message)
        except Exception as error:
            if not self._has_answered:
                raise
            is_gone = isinstance(error, ReplicaDiedError)
            code = status.WS_1012_SERVICE_RESTART if is_gone else status.WS_1011_INTERNAL_ERROR
            if not (self._is_closed and _is_disconnect(error)):
                error_reply(error)  # which logs it
        finally:
            posting.cancel()
            self._call.cancel()
        await self._to_client({"type": "websocket.close", "code": code})

    async def _to_client(self, message: Message) -> None:
        if message["type"] == ROOM:
            self._room += message["size"]
            if self._room > 0:
                self._has_room.set()
        elif not self._is_closed:
            self._has_answered = True
            with suppress(OSError):  # the client has left, which `_to_replica` tells the app
                await self._send(message)
            is_denied = message["type"].endswith(".body") and not message.get("more_body")
            self._is_closed |= is_denied or message["type"] == "websocket.close"

    async def _to_replica(self) -> None:
        await self._receive()  # `websocket.connect`, which the replica makes for itself
        while True:
            await self._has_room.wait()  # at first, until the call has started
            message = await self._receive()
            duplex.post(self._call._refs.completed(), message)
            if message["type"] == "websocket.disconnect":
                self._is_closed = True
                return
            self._room -= size_of(message)
            if self._room <= 0:
                self._has_room.clear()


def _is_disconnect(error: Exception) -> bool:
    """Whether the app ended on the news that its client had left, which is no failure."""
    return isinstance(getattr(error, "cause", None), WebSocketDisconnect | ConnectionResetError)
