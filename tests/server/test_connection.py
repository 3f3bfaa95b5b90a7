import asyncio
import socket

import uvicorn
from uvicorn.server import ServerState

from headway.server.connection import Connection


class Impatient(Connection):
    stall_seconds = 0.01


def test_a_client_that_stops_reading_is_disconnected():
    async def scenario():
        seen = asyncio.get_running_loop().create_future()

        async def flood(scope, receive, send):
            await receive()
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": bytes(2**22), "more_body": True})
            seen.set_result(await receive())

        config = uvicorn.Config(flood, log_config=None)
        ours, theirs = socket.socketpair()
        with theirs:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: Impatient(config, ServerState(), {}), ours
            )
            theirs.sendall(b"GET / HTTP/1.1\r\n\r\n")
            return await seen

    assert asyncio.run(scenario()) == {"type": "http.disconnect"}
