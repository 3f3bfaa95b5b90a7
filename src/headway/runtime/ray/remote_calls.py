"""Typed calls to Ray's actors, and how a result or an error of Ray's reaches Headway's loop."""

import time
from collections.abc import Awaitable, Callable
from math import inf
from threading import current_thread, main_thread
from typing import Any, Concatenate, ParamSpec, TypeVar, TypeVarTuple

import ray
from ray.actor import ActorHandle

from headway import exceptions
from headway.runtime.core.results import CANCELLED
from headway.runtime.loop import Loop
from headway.runtime.ray import internals
from headway.runtime.rpc.serialization import SerializedError

A = TypeVar("A")
P = ParamSpec("P")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")

_POLL_SECONDS = 0.1
_ERROR_CLASSES: list[tuple[type[BaseException], type[exceptions.RayError]]] = [
    (ray.exceptions.ActorUnschedulableError, exceptions.ActorUnschedulableError),
    (ray.exceptions.ActorPlacementGroupRemoved, exceptions.ActorPlacementGroupRemoved),
    (ray.exceptions.RayActorError, exceptions.ActorDiedError),
    (ray.exceptions.WorkerCrashedError, exceptions.WorkerCrashedError),
    (ray.exceptions.NodeDiedError, exceptions.WorkerCrashedError),
    (ray.exceptions.LocalRayletDiedError, exceptions.WorkerCrashedError),
    (ray.exceptions.OutOfMemoryError, exceptions.WorkerCrashedError),
    (ray.exceptions.OwnerDiedError, exceptions.OwnerDiedError),
    (ray.exceptions.ObjectLostError, exceptions.ObjectLostError),
    (ray.exceptions.ObjectStoreFullError, exceptions.ObjectStoreFullError),
    (ray.exceptions.OutOfDiskError, exceptions.OutOfDiskError),
    (ray.exceptions.RuntimeEnvSetupError, exceptions.RuntimeEnvSetupError),
    (ray.exceptions.TaskUnschedulableError, exceptions.TaskUnschedulableError),
    (ray.exceptions.TaskPlacementGroupRemoved, exceptions.TaskPlacementGroupRemoved),
]


def call_actor(
    actor: ActorHandle[A],
    method: Callable[Concatenate[A, P], Awaitable[R]],
    *args: P.args,
    **kwargs: P.kwargs,
) -> ray.ObjectRef[R]:
    """`actor.method.remote(...)`, in a form whose arguments and result mypy can check."""
    ref: ray.ObjectRef[R] = getattr(actor, method.__name__).remote(*args, **kwargs)
    return ref


def system_actor(cls: type[A], name: str) -> ActorHandle[A]:
    """The cluster's only actor of this name. It starts on the head when it is first needed."""
    actor_class: Any = ray.remote(cls)
    actor: ActorHandle[A] = actor_class.options(
        name=name,
        namespace=internals.NAMESPACE,
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        resources=internals.ON_HEAD,
        max_concurrency=10**6,
        max_restarts=-1,
        scheduling_strategy="DEFAULT",
        enable_task_events=False,
    ).remote()
    return actor


class RefWatcher:
    """Runs a callback under the loop's lock when one of Ray's refs has a result."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self._watched: dict[ray.ObjectRef[Any], None] = {}

    def watch(self, ref: ray.ObjectRef[R], callback: Callable[[R | BaseException], None]) -> None:
        self._watched[ref] = None
        internals.on_ready(ref, lambda _: self.post(self._read, ref, callback))

    def post(self, callback: Callable[[*Ts], object], *args: *Ts) -> None:
        """For a thread that must not wait for the lock, whose holder may be waiting on Ray."""
        self.loop.soon(callback, *args)
        self.loop.waker.wake()

    def wait_as_task(self, ready: Callable[[], object], timeout: float | None = None) -> bool:
        """`Loop.wait` for a task. Ray frees a task's CPUs only while its main thread is blocked
        inside Ray, so this blocks in `ray.wait` on the watched refs."""
        if current_thread() is not main_thread():
            return self.loop.wait(ready, timeout)
        deadline = inf if timeout is None else time.monotonic() + timeout
        while not self.loop.wait(ready, 0):
            if (left := min(deadline - time.monotonic(), _POLL_SECONDS)) <= 0 or self.loop.closed:
                return False
            with self.loop:
                watched = list(self._watched)
            if not watched:
                self.loop.wait(lambda: self._watched or ready(), left)
            elif done := ray.wait(watched, timeout=left, fetch_local=False)[0]:
                self.loop.wait(lambda: done[0] not in self._watched, left)
        return True

    def _read(self, ref: Any, callback: Callable[[Any], None]) -> None:
        """Most results are bytes. Ray reads any other on its own thread, since that may block."""
        if (data := internals.read_bytes(ref)) is not None:
            self._deliver(ref, callback, data)
        else:
            internals.on_completed(ref, lambda read: self.post(self._deliver, ref, callback, read))

    def _deliver(self, ref: Any, callback: Callable[[Any], None], result: object) -> None:
        self._watched.pop(ref, None)
        self.loop.notify()
        callback(result)


def translate_error(error: BaseException) -> exceptions.RayError:
    matches = (ours for theirs, ours in _ERROR_CLASSES if isinstance(error, theirs))
    return next(matches, exceptions.RaySystemError)(str(error).strip() or repr(error))


def error_value(error: BaseException) -> SerializedError:
    """Ray's error as the value of a Headway ref."""
    cause = getattr(error, "cause", error)  # an async actor's cancelled call comes wrapped
    is_cancelled = isinstance(cause, ray.exceptions.TaskCancelledError)
    return CANCELLED if is_cancelled else SerializedError.of(translate_error(error))
