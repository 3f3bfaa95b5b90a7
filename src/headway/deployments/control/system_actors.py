"""Headway's own actors: starting them, calling them, and the state that outlasts a restart."""

import io
import logging
import os
import pickle
import secrets
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from contextvars import Context
from pathlib import Path
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeVar, overload

import cloudpickle

from headway.exceptions import StorageError
from headway.runtime.backend import ActorInterface, RemoteCode
from headway.runtime.options import ActorOptions
from headway.runtime.refs import ObjectRef
from headway.runtime.routing import ControlOptions
from headway.runtime.session import current_backend

logger = logging.getLogger("headway.serve")

P = ParamSpec("P")
T = TypeVar("T")

NAMESPACE = "headway.serve"
CONTROLLER = "controller"
LARGE_BYTES = 1 << 20
"""Longer `bytes`, such as a deployment's arguments, get a file each, which is written only once."""
_OPTIONS = ControlOptions(max_task_retries=3)
"""A call is sent again after its actor's restart, but not for ever: it may have been the cause."""


class ControlRef(ObjectRef, Generic[T]):
    """For the type checker only: a ref to a control call's result."""

    @abstractmethod
    def __await__(self) -> Generator[Any, None, T]: ...


@overload
def call_control(
    actor: ObjectRef,
    method: Callable[Concatenate[Any, P], Awaitable[T]],
    *args: P.args,
    **kwargs: P.kwargs,
) -> ControlRef[T]: ...
@overload
def call_control(
    actor: ObjectRef, method: Callable[Concatenate[Any, P], T], *args: P.args, **kwargs: P.kwargs
) -> ControlRef[T]: ...
def call_control(actor: ObjectRef, method: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls a method such as `Replica.stop` ahead of all users' calls, whatever the urgency."""
    return current_backend().call(actor, method.__name__, (args, kwargs), _OPTIONS)


def when_answered(answer: ObjectRef, callback: Callable[[ObjectRef], None]) -> None:
    """`callback` runs under the loop's lock. No task counts as waiting meanwhile."""
    current_backend().subscribe(answer, lambda: callback(answer))


def start_actor(cls: type, args: tuple[Any, ...], options: ActorOptions, label: str) -> ObjectRef:
    create, interface = current_backend().create_actor, ActorInterface(label, {})
    actor, _ = Context().run(create, RemoteCode(label, cls), (args, {}), options, interface)
    return actor


def shared_actor(cls: type, name: str, node: Literal["head", "here"]) -> ObjectRef:
    """Gets or creates the detached actor of this name, which outlives the program that starts it.

    It is restarted whenever it dies, and its constructor gets the same `SavedState` each time.
    """
    options = ActorOptions(
        name=name,
        namespace=NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        max_restarts=-1,
        pinned=node,
    )
    return start_actor(cls, (SavedState(f"{name}-{secrets.token_hex(8)}"),), options, name)


def find_actor(name: str) -> ObjectRef | None:
    found = current_backend().find_actor(name, NAMESPACE)
    return found and found[0]


class SavedState(Generic[T]):
    """An actor's checkpoint. It is in the runtime's folder, so the actor must stay on one node."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._large: set[Path] = set()  # the files of large values that have been written

    def load(self) -> T | None:
        """None before the first save. Raises `StorageError` if the last save failed."""
        try:
            pickled = self._path.read_bytes()
        except FileNotFoundError:
            return None
        if not pickled:
            raise StorageError(f"its state could not be saved in {self._path.parent}")
        unpickler = _StateUnpickler(pickled)
        state: T = unpickler.load()
        self._large = set(unpickler.large)
        return state

    def save(self, state: T) -> bool:
        """A failure empties the file, since an older state would bring back old apps or keys."""
        pickler = _StatePickler(pickled := io.BytesIO(), self._path)
        pickler.dump(state)
        draft = self._path.with_suffix(".draft")
        try:
            for path in pickler.large.keys() - self._large:
                draft.write_bytes(pickler.large[path])
                self._large.add(draft.replace(path))
            draft.write_bytes(pickled.getvalue())
            draft.replace(self._path)
        except OSError as error:
            logger.debug("%s could not be saved: %s", self._path, error)
            with suppress(OSError):  # the folder has been removed, or has no room for a file
                draft.unlink(missing_ok=True)
                self._path.touch()
                os.truncate(self._path, 0)  # truncating needs neither space nor a file descriptor
            return False
        finally:
            for path in self._large - pickler.large.keys():
                self._large.remove(path)
                with suppress(OSError):
                    path.unlink()
        return True

    @property
    def _path(self) -> Path:
        return current_backend().scratch / self._name


class _StatePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, path: Path) -> None:
        super().__init__(file)
        self._path = path
        self.large: dict[Path, bytes] = {}

    def persistent_id(self, value: object) -> str | None:
        if type(value) is not bytes or len(value) <= LARGE_BYTES:
            return None
        path = self._path.with_suffix(f".{hash(value):x}")  # `bytes` compute their hash only once
        self.large[path] = value
        return str(path)


class _StateUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes) -> None:
        super().__init__(io.BytesIO(pickled))
        self.large: dict[Path, bytes] = {}

    def persistent_load(self, name: str) -> bytes:
        if (path := Path(name)) not in self.large:
            self.large[path] = path.read_bytes()
        return self.large[path]
