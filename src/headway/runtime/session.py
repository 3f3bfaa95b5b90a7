"""The runtime that this process uses: started, joined, or inherited through a fork."""

import atexit
import os
from collections.abc import Mapping
from dataclasses import dataclass
from threading import RLock
from typing import TYPE_CHECKING, Any, Self

from headway.exceptions import InvalidRequest
from headway.runtime.options import RuntimeOptions, check_option

if TYPE_CHECKING:
    from headway.runtime.backend import Backend

_NO_EFFECT = {"include_dashboard", "logging_level", "log_to_driver", "object_store_memory"}
"""Ray's options that change no result."""


@dataclass(frozen=True)
class Context:
    """What `init` returns. As a context manager, it shuts down at the end of the block."""

    address: str
    """Another program of the same user joins with `headway.init(address=...)`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutdown()


class _Session:
    backend: "Backend | None" = None
    inherited: str | None = None  # the address of the runtime that a forked child's parent used
    lock = RLock()


def init(
    address: str | None = None,
    *,
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    resources: Mapping[str, float] | None = None,
    namespace: str | None = None,
    starvation_seconds: float | None = None,
    starvation_share: float | None = None,
    ignore_reinit_error: bool = False,
    **others: object,
) -> Context:
    """Starts a runtime on this machine, or joins the one at `address`.

    Optional: the first task starts one with the machine's usable cores and visible GPUs.
    """
    settings: dict[str, Any] = {
        "num_cpus": num_cpus,
        "num_gpus": num_gpus,
        "resources": resources,
        "starvation_seconds": starvation_seconds,
        "starvation_share": starvation_share,
    }
    given = {name: value for name, value in settings.items() if value is not None}
    for name, value in (given | ({} if namespace is None else {"namespace": namespace})).items():
        check_option(name, value)
    for name in others.keys() - _NO_EFFECT:
        raise InvalidRequest(f"init has no option {name}", name)
    if address and given:
        raise InvalidRequest(f"{next(iter(given))} cannot be set when joining a runtime", "address")

    from headway.runtime.embedded import start

    with _Session.lock:
        if _Session.backend is None:
            _Session.backend = (
                start.attach(address, namespace)
                if address
                else start.start(RuntimeOptions(**given), namespace)
            )
        elif not ignore_reinit_error:
            raise RuntimeError(
                "a runtime is already in use; call headway.shutdown() first, or pass "
                "ignore_reinit_error=True"
            )
        return Context(_Session.backend.address)


def shutdown() -> None:
    """Leaves the runtime. If this program started it, ends its workers and frees its memory."""
    with _Session.lock:
        backend, _Session.backend, _Session.inherited = _Session.backend, None, None
        if backend:
            backend.shutdown()


def is_initialized() -> bool:
    return _Session.backend is not None


def current_backend(address: str | None = None) -> "Backend":
    """If there is none yet, joins `address` or the parent's runtime, or else starts one."""
    while (backend := _Session.backend) is None:
        init(address or _Session.inherited, ignore_reinit_error=True)
    return backend


def use_backend(backend: "Backend") -> None:
    """For a worker, which is handed its runtime."""
    _Session.backend = backend


def _after_fork() -> None:
    _Session.lock = RLock()
    if backend := _Session.backend:
        _Session.backend, _Session.inherited = None, backend.address
        backend.abandon()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(shutdown)
