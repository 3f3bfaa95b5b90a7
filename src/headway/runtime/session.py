"""The runtime that this process uses: started, joined, or inherited through a fork."""

import atexit
import os
from collections.abc import Mapping
from dataclasses import dataclass
from threading import RLock
from typing import TYPE_CHECKING, Any, Literal, Self

from headway.exceptions import InvalidRequest
from headway.runtime.options import ProgramOptions, RuntimeOptions, check_option

if TYPE_CHECKING:
    from headway.runtime.backend import RuntimeBackend

ANNOUNCEMENT = "serving"
_NO_EFFECT = {"include_dashboard", "logging_level", "log_to_driver"}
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
    backend: "RuntimeBackend | None" = None
    inherited: str | None = None  # the address of the runtime that a forked child's parent used
    lock = RLock()


def init(
    address: str | None = None,
    *,
    backend: Literal["embedded", "ray"] | None = None,
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    resources: Mapping[str, float] | None = None,
    object_store_memory: float | None = None,
    namespace: str | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    starvation_seconds: float | None = None,
    starvation_share: float | None = None,
    ignore_reinit_error: bool = False,
    _system_config: Mapping[str, Any] | None = None,
    **others: object,
) -> Context:
    """Starts a runtime on this machine, or joins the one at `address`.

    That is a Ray cluster's "HOST:PORT" or "ray://HOST:PORT", or another program's
    `Context.address`. "auto" is this user's latest running `headway serve`, or else a Ray cluster.

    Optional: the first task starts one with the machine's usable cores and visible GPUs.
    """
    for name in others.keys() - _NO_EFFECT:
        raise InvalidRequest(f"init has no option {name}", name)
    _given(address=address, backend=backend)
    program = ProgramOptions(**_given(namespace=namespace, runtime_env=runtime_env))
    settings = _given(
        num_cpus=num_cpus,
        num_gpus=num_gpus,
        resources=resources,
        object_store_memory=object_store_memory,
        starvation_seconds=starvation_seconds,
        starvation_share=starvation_share,
        _system_config=_system_config,
    )
    with _Session.lock:
        if _Session.backend is None:
            _Session.backend = _enter(address, backend, RuntimeOptions(**settings), program)
        elif not ignore_reinit_error:
            raise RuntimeError(
                "a runtime is already in use; call headway.shutdown() first, or pass "
                "ignore_reinit_error=True"
            )
        return Context(_Session.backend.address)


def _given(**options: object) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        check_option(name, value)
    return given


def _enter(
    address: str | None, backend: str | None, options: RuntimeOptions, program: ProgramOptions
) -> "RuntimeBackend":
    from headway.runtime.embedded import start as embedded

    if address == "auto" and backend != "ray":
        address = embedded.announced() or address
    is_path = address is not None and address.startswith("/")
    if backend == ("ray" if is_path else "embedded") and address:
        raise InvalidRequest(f"no {backend} runtime is at the address {address!r}", "address")
    if address is None and backend != "ray":
        return embedded.start(options, program)
    if address and is_path:
        return embedded.attach(address, options, program)

    from headway.runtime.ray import start as ray

    return ray.attach(address, options, program) if address else ray.start(options, program)


def shutdown() -> None:
    """Leaves the runtime. If this program started it, ends its workers and frees its memory."""
    with _Session.lock:
        try:
            if _Session.backend:
                _Session.backend.shutdown()  # its last callbacks still find it here
        finally:
            _Session.backend = _Session.inherited = None


def is_initialized() -> bool:
    return _Session.backend is not None


def current_backend(address: str | None = None) -> "RuntimeBackend":
    """If there is none yet, joins `address` or the parent's runtime, or else starts one."""
    while (backend := _Session.backend) is None:
        init(address or _Session.inherited, ignore_reinit_error=True)
    return backend


def announce() -> None:
    """Makes this the runtime that `init(address="auto")` finds, until a later one is announced."""
    if not (backend := current_backend()).is_cluster:  # Ray has its own way to be found
        (backend.scratch / ANNOUNCEMENT).touch()


def use_backend(backend: "RuntimeBackend") -> None:
    """For a worker, which is handed its runtime."""
    _Session.backend = backend


def _after_fork() -> None:
    _Session.lock = RLock()
    if backend := _Session.backend:
        _Session.backend, _Session.inherited = None, backend.address
        backend.abandon()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(shutdown)
