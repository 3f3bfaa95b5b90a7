"""Tells quickly whether a cluster's address can be right. Ray would keep trying for minutes."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

from headway.exceptions import InvalidRequest, RaySystemError

CLIENT = "ray://"
_TIMEOUT_SECONDS = 4
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def check_reachable(address: str) -> None:
    """Ray speaks gRPC, whose servers answer the preface, or with TLS hang up on it."""
    try:
        with socket.create_connection(_split(address), _TIMEOUT_SECONDS) as sock:
            sock.sendall(_HTTP2_PREFACE)
            with suppress(ConnectionResetError):
                if sock.recv(5) == b"HTTP/":
                    raise OSError("it is a web server")
    except OSError as error:
        raise RaySystemError(
            f"no runtime answers at {address!r} ({error.strerror or error}); give the address of a "
            "running head, whose port is usually 6379, or 10001 with ray://"
        ) from None


def _split(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        place = address.removeprefix(CLIENT)
        parts = urlsplit(f"//{place}")
        if parts.netloc == place and parts.hostname and parts.port:
            return parts.hostname.encode("idna").decode(), parts.port
    raise InvalidRequest(
        f'address must be "HOST:PORT", "ray://HOST:PORT", "auto" or what headway.init returned; '
        f"got {address!r:.60}",
        "address",
    )
