"""Unix sockets between a caller and an actor on one node, which Ray's calls are slow to cross.

They have abstract names, so that a killed actor leaves no file. Any user can reach such a name, so
each end checks that the other runs as the same user before it reads anything. Both need Linux.
"""

import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from headway.runtime.loop import Loop
from headway.runtime.rpc import sockets

_CREDENTIALS = struct.Struct("iII")  # the process, user and group


def listen(loop: Loop, name: str, accepted: Callable[[socket.socket], object]) -> None:
    def check(sock: socket.socket) -> None:
        if _keep_if_same_user(sock):
            accepted(sock)

    if hasattr(socket, "SO_PEERCRED"):
        with suppress(OSError):  # callers then go through Ray
            sockets.listen(loop, _address(name), check)


def connect(name: str) -> socket.socket | None:
    """None if the caller has to go through Ray."""
    if hasattr(socket, "SO_PEERCRED"):
        with suppress(OSError):
            sock = sockets.connect(_address(name), 0)
            return sock if _keep_if_same_user(sock) else None
    return None


def _address(name: str) -> str:
    return f"\0headway-{name}"


def _keep_if_same_user(sock: socket.socket) -> bool:
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    if not (is_same := _CREDENTIALS.unpack(credentials)[1] == os.geteuid()):
        sock.close()
    return bool(is_same)
