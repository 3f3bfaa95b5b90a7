"""The functions of `headway` that Ray Core has too."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar, cast

from headway.exceptions import InvalidRequest
from headway.runtime.api.remote import ActorClass, ActorHandle, RemoteFunction
from headway.runtime.backend import Waitable
from headway.runtime.options import check_option
from headway.runtime.refs import ObjectRef
from headway.runtime.session import current_backend
from headway.urgency import is_finite_number

W = TypeVar("W", bound=Waitable)


def remote(target: Any = None, /, **options: Any) -> Any:
    """Makes a function a task, or a class an actor. Use it bare, or with options."""
    if target is None:
        return partial(remote, **options)
    if isinstance(target, type):
        return ActorClass(target, options)
    if not callable(target) or isinstance(target, RemoteFunction | ActorClass):
        raise TypeError(f"@remote goes once on a function or a class; got {target!r:.60}")
    return RemoteFunction(target, options)


def put(value: object) -> ObjectRef:
    """Stores a value once, for many tasks to read. Later changes to `value` do not reach it."""
    if isinstance(value, ObjectRef):
        raise TypeError("put takes a value, and this is a ref already; to nest it, put [ref]")
    return current_backend().put(value)


def get(object_refs: ObjectRef | Sequence[ObjectRef], *, timeout: float | None = None) -> Any:
    """The value of a ref, or a list of the values of several. Arrays come read-only.

    Raises the first ref's error in order, or `GetTimeoutError` after `timeout` seconds.
    """
    _check_timeout(timeout)
    if isinstance(object_refs, ObjectRef):
        return current_backend().get([object_refs], timeout)[0]
    _check_refs("get", object_refs, ObjectRef)
    return current_backend().get(object_refs, timeout)


def wait(
    object_refs: Sequence[W],
    *,
    num_returns: int = 1,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> tuple[list[W], list[W]]:
    """Returns up to `num_returns` refs that are ready and the rest, each in the given order.

    `fetch_local` is accepted for Ray's sake, and changes nothing.
    """
    _check_timeout(timeout)
    _check_refs("wait", object_refs, Waitable)
    if not object_refs:
        return [], []
    if len(set(object_refs)) < len(object_refs):
        raise InvalidRequest("wait takes each ref only once", "object_refs")
    if not (isinstance(num_returns, int) and 1 <= num_returns <= len(object_refs)):
        raise InvalidRequest(
            f"num_returns must be from 1 to {len(object_refs)}, the number of refs; "
            f"got {num_returns!r}",
            "num_returns",
        )
    ready = cast(list[W], current_backend().wait(object_refs, num_returns, timeout)[:num_returns])
    chosen = set(ready)
    return ready, [ref for ref in object_refs if ref not in chosen]


def cancel(ref: Waitable, *, force: bool = False, recursive: bool = True) -> None:
    """Drops work that has not started. Its ref then raises `TaskCancelledError`.

    A running task gets a `KeyboardInterrupt`, or with `force` is killed. A running async method is
    cancelled, and a sync one or a batch finishes. With `recursive`, the tasks and calls that a task
    or a method has submitted are cancelled too.
    """
    if not isinstance(ref, Waitable):
        raise TypeError(f"cancel takes one ref; got {ref!r:.60}. To end an actor, use kill")
    current_backend().cancel(ref, force=force, recursive=recursive)


def kill(actor: ActorHandle, *, no_restart: bool = True) -> None:
    """Ends an actor's process at once. Its unfinished calls raise `RayActorError`."""
    if not isinstance(actor, ActorHandle):
        raise TypeError(f"kill takes an actor's handle; got {actor!r:.60}. For a task, use cancel")
    current_backend().kill(actor._ref, no_restart=no_restart)


def get_actor(name: str, namespace: str | None = None) -> ActorHandle:
    """Finds a living actor by its name, or raises `ValueError`."""
    check_option("name", name)
    if namespace is not None:
        check_option("namespace", namespace)
    found = current_backend().find_actor(name, namespace)
    if found is None:
        where = "this program's namespace" if namespace is None else f"the namespace {namespace!r}"
        raise InvalidRequest(f"no actor is named {name!r} in {where}", "name")
    return ActorHandle(*found)


def cluster_resources() -> dict[str, float]:
    return current_backend().resources()[0]


def available_resources() -> dict[str, float]:
    """What nothing holds now. A resource with none left is left out."""
    return current_backend().resources()[1]


def _check_timeout(timeout: float | None) -> None:
    if not (timeout is None or (is_finite_number(timeout) and timeout >= 0)):
        raise InvalidRequest(
            f"timeout must be None or seconds, 0 or more; got {timeout!r}", "timeout"
        )


def _check_refs(function: str, refs: object, kind: Any) -> None:
    if not isinstance(refs, list | tuple):
        raise TypeError(f"{function} takes a list of refs; got {refs!r:.60}")
    # Checked by type, since an abstract class is slow to test each of 100,000 refs against.
    for each in set(map(type, refs)):
        if not issubclass(each, kind):
            raise TypeError(f"{function} takes refs; got a value of type {each.__name__}")
