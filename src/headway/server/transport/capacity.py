"""Admission control: limits on a process's connections, open requests and buffered bodies."""

import resource
from dataclasses import dataclass, field
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from headway.exceptions import Overloaded
from headway.urgency import PriorityClass, Urgency

MAX_CONNECTIONS = 16_384
MAX_BODIES_BYTES = 512 * 2**20
SMALL_BODY_BYTES = 64 * 2**10
"""A body up to this size is never refused for the memory that others hold."""
BULK_SHARE = 0.75
"""The share of open requests and of body memory that bulk work may take."""

_RESERVATION_KEY = "headway.reservation"


class PortFull(Overloaded):
    """The response to this closes the connection, which frees a descriptor for the next client."""


def max_connections() -> int:
    """Leaves some file descriptors for the runtime, the job store and files in transfer."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return max(16, min((limit - 64) * 3 // 4, MAX_CONNECTIONS))


@dataclass
class CapacityUsage:
    """What all the ports of one process hold together, since they share its descriptors."""

    ports: list[set[Any]] = field(default_factory=list)
    """Each port's open connections."""
    opening: int = 0
    """Connections that are accepted, but in no port's set yet."""
    requests: int = 0
    transfers: int = 0
    body_bytes: int = 0


@dataclass(slots=True)
class Reservation:
    """What one request holds until it ends. Each method may raise `PortFull`."""

    usage: CapacityUsage
    body_bytes: int = 0
    is_admitted: bool = False
    is_transfer: bool = False
    share: float = 1
    """Of each limit. It is less for bulk work, once `admit` knows the request as such."""

    def hold(self, size: int) -> None:
        """Counts a chunk of the body that stays in memory."""
        self.body_bytes += size
        self.usage.body_bytes += size
        self._check_memory()

    def admit(self, urgency: Urgency) -> None:
        """Counts a request that may take long. An eighth of the connections are for probes."""
        self.share = BULK_SHARE if urgency.priority_class is PriorityClass.BULK else 1
        self._check_memory()
        if self.usage.requests >= max_connections() * 7 // 8 * self.share:
            raise PortFull(
                f"the server has {self.usage.requests:,} requests open, and no connection for more"
            )
        self.is_admitted = True
        self.usage.requests += 1

    def admit_transfer(self) -> None:
        """Counts an upload or a download, which takes a second descriptor."""
        if self.usage.transfers >= max_connections() // 16:
            raise PortFull(f"the server is already moving {self.usage.transfers:,} files")
        self.is_transfer = True
        self.usage.transfers += 1

    def release(self) -> None:
        self.usage.body_bytes -= self.body_bytes
        self.usage.requests -= self.is_admitted
        self.usage.transfers -= self.is_transfer

    def _check_memory(self) -> None:
        limit = MAX_BODIES_BYTES * self.share
        if self.body_bytes > SMALL_BODY_BYTES and self.usage.body_bytes > limit:
            held = self.usage.body_bytes >> 20
            raise PortFull(f"the server already holds {held} MiB of requests' bodies")


def reservation_of(scope: Scope) -> Reservation:
    reservation: Reservation = scope[_RESERVATION_KEY]
    return reservation


@dataclass
class ReserveCapacity:
    """Gives each request a reservation, and releases it however the request ends."""

    app: ASGIApp
    usage: CapacityUsage

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reservation = scope[_RESERVATION_KEY] = Reservation(self.usage)
        try:
            await self.app(scope, receive, send)
        finally:
            reservation.release()
