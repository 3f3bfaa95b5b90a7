"""Checks that need no import of Ray: of the extra, a cluster's address and its settings."""

import socket
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from headway.exceptions import InvalidRequest, RaySystemError

CLIENT_SCHEME = "ray://"
_TIMEOUT_SECONDS = 4
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

_LEASE = "worker_lease_timeout_milliseconds"
FAIR_LEASE_CONFIG = {_LEASE: 20, "idle_worker_killing_time_threshold_ms": 10_000}
"""The settings that make drivers take turns at the workers. A driver keeps its leased workers while
it has work, so leases must be short. Workers must then be allowed to idle for longer, or Ray would
kill them between two leases."""


def has_ray() -> bool:
    return find_spec("ray") is not None


def require_ray(*, as_client: bool = False) -> None:
    if not has_ray() or (as_client and find_spec("grpc") is None):
        raise RaySystemError("clusters need the extra `ray`: in a clone, pip install '.[ray]'")


def missing_settings(config: Mapping[str, Any]) -> dict[str, int]:
    """The part of `FAIR_LEASE_CONFIG` that a cluster started with `config` lacks."""
    missing = {name: value for name, value in FAIR_LEASE_CONFIG.items() if name not in config}
    if int(config.get(_LEASE, 0)) > FAIR_LEASE_CONFIG[_LEASE]:
        missing[_LEASE] = FAIR_LEASE_CONFIG[_LEASE]
    return missing


def check_reachable(address: str) -> None:
    """Fails within seconds on a wrong address, which Ray would keep trying for minutes.

    Ray speaks gRPC, whose servers answer the HTTP/2 preface, or hang up on it if they use TLS.
    """
    try:
        with socket.create_connection(_host_and_port(address), _TIMEOUT_SECONDS) as sock:
            sock.sendall(_HTTP2_PREFACE)
            with suppress(ConnectionResetError):
                if sock.recv(5) == b"HTTP/":
                    raise OSError("it is a web server")
    except OSError as error:
        raise RaySystemError(
            f"no runtime answers at {address!r} ({error.strerror or error}); give the address of a "
            "running head, whose port is usually 6379, or 10001 with ray://"
        ) from None


def _host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        authority = address.removeprefix(CLIENT_SCHEME)
        parts = urlsplit(f"//{authority}")
        if parts.netloc == authority and parts.hostname and parts.port:
            return parts.hostname.encode("idna").decode(), parts.port
    raise InvalidRequest(
        f'address must be "HOST:PORT", "ray://HOST:PORT", "auto" or what headway.init returned; '
        f"got {address!r:.60}",
        "address",
    )
