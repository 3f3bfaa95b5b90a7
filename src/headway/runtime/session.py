"""The runtime that this process uses: started, joined, or inherited through a fork."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from threading import RLock
from typing import Any, Self

from headway.runtime.backend import RuntimeBackend
from headway.runtime.cluster import LOOPBACK

ANNOUNCEMENT = "serving"
"""The name of the file that `announce` leaves in the runtime's folder."""


@dataclass(frozen=True)
class Context(Mapping[str, Any]):
    """What `init` returns. As a context manager, it shuts down at the end of the block.

    It can also be read as its `address_info`: `init()["address"]`.
    """

    address: str
    """Another program of the same user joins with `headway.init(address=...)`."""
    node_id: str = ""
    node_ip_address: str = LOOPBACK
    dashboard_url: None = None
    """Ray's dashboard never runs."""
    python_version: str = sys.version.partition(" ")[0]

    @property
    def address_info(self) -> dict[str, Any]:
        return {
            "address": self.address,
            "gcs_address": self.address,
            "node_id": self.node_id,
            "node_ip_address": self.node_ip_address,
            "webui_url": self.dashboard_url,
        }

    def disconnect(self) -> None:
        shutdown()

    def __getitem__(self, key: str) -> Any:
        return self.address_info[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.address_info)

    def __len__(self) -> int:
        return len(self.address_info)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutdown()


class _Session:
    backend: RuntimeBackend | None = None
    parent_address: str | None = None  # in a forked child, of the runtime that its parent used
    auto_init: Callable[[str | None], object]
    lock = RLock()


def begin(connect: Callable[[], RuntimeBackend], *, ignore_reinit_error: bool) -> Context:
    """Uses the backend that `connect` returns, unless this process has a backend already."""
    with _Session.lock:
        if _Session.backend is None:
            _Session.backend = connect()
        elif not ignore_reinit_error:
            raise RuntimeError(
                "a runtime is already in use; call headway.shutdown() first, or pass "
                "ignore_reinit_error=True"
            )
        here = _Session.backend.introspection
        return Context(_Session.backend.address, here.node_id(), here.node_address())


def shutdown(*, wait_for_processes: bool = False) -> None:
    """Leaves the runtime. If this program started it, ends its workers and frees its memory.

    It always waits for those, so `wait_for_processes` changes nothing.
    """
    with _Session.lock:
        try:
            if _Session.backend:
                _Session.backend.shutdown()  # its last callbacks still need `current_backend`
        finally:
            _Session.backend = _Session.parent_address = None


def is_initialized() -> bool:
    return _Session.backend is not None


def current_backend(address: str | None = None) -> RuntimeBackend:
    """If there is none yet, joins `address` or the parent's runtime, or else starts a runtime."""
    while (backend := _Session.backend) is None:
        _Session.auto_init(address or _Session.parent_address)
    return backend


def set_auto_init(init: Callable[[str | None], object]) -> None:
    """Tells `current_backend` how to connect. The backends import this module, so it cannot
    import them."""
    _Session.auto_init = init


def use_backend(backend: RuntimeBackend) -> None:
    """For a worker, which is given its backend."""
    _Session.backend = backend


def announce(label: str = "") -> None:
    """Lets `init(address="auto")` find this runtime. `label` tells it from others."""
    if not (backend := current_backend()).is_cluster:  # Ray has its own way to be found
        with suppress(OSError):  # in full shared memory, the file stays empty
            (backend.scratch / ANNOUNCEMENT).write_text(label)


def _after_fork() -> None:
    _Session.lock = RLock()
    if backend := _Session.backend:
        _Session.backend, _Session.parent_address = None, backend.address
        backend.abandon()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(shutdown)
