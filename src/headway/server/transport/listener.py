"""The server's port, bound before models load so that a clash shows at once."""

import errno
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address

from headway.exceptions import HeadwayError

BACKLOG = 2048

_WILDCARD_TO_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Listener:
    """A bound port. It refuses connections until `listen`, so no probe can take it for ready."""

    def __init__(self, host: str, port: int) -> None:
        self.host, self.port = host, port
        with self._explaining_errors():
            # A name such as localhost may have both families, and more clients try IPv4.
            family, kind, protocol, _, address = min(
                socket.getaddrinfo(host, port, type=socket.SOCK_STREAM),
                key=lambda entry: entry[0] != socket.AF_INET,
            )
            self.socket = socket.socket(family, kind, protocol)
            try:
                # Without this, a restart would wait a minute for old connections to time out.
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                self.socket.bind(address)
            except OSError:
                self.socket.close()
                raise
        self._ip, self.port = self.socket.getsockname()[:2]
        self.is_loopback = ip_address(self._ip).is_loopback
        ip = _WILDCARD_TO_LOOPBACK.get(self._ip, self._ip)
        self.url = f"http://[{ip}]:{self.port}" if ":" in ip else f"http://{ip}:{self.port}"
        """Where a client on this machine reaches the port."""

    def warn_if_exposed(self, remedy: str) -> None:
        """Warns if other machines can reach the port. Call it only for a port without keys."""
        if not self.is_loopback:
            logging.getLogger("headway.serve").warning(
                "Anybody who can reach port %d on %s can use this server, which has no key; %s.",
                *(self.port, self._ip, remedy),
            )

    def listen(self) -> None:
        # Two servers that start together can both bind, and the later one then fails here.
        with self._explaining_errors():
            self.socket.listen(BACKLOG)

    def close(self) -> None:
        self.socket.close()

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
                raise HeadwayError(
                    f"port {self.port} on {self.host} is in use; choose another"
                ) from None
            raise HeadwayError(f"cannot listen on {self.host}:{self.port}: {error}") from None
