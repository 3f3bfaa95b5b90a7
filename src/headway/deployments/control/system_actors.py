"""The system's own actors and calls, which have no urgency of a user's."""

import io
import logging
import os
import pickle
import secrets
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, cast

import cloudpickle

from headway.exceptions import StorageError
from headway.runtime.backend import ActorInterface, RemoteCode
from headway.runtime.options import ActorOptions
from headway.runtime.refs import ObjectRef
from headway.runtime.routing import ControlOptions
from headway.runtime.session import current_backend

logger = logging.getLogger("headway.serve")

T = TypeVar("T")
LARGE_BYTES = 1 << 20
"""Longer `bytes`, such as a deployment's arguments, get a file each, which is written only once."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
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


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes) -> None:
        super().__init__(io.BytesIO(pickled))
        self.large: dict[Path, bytes] = {}

    def persistent_load(self, name: str) -> bytes:
        if (path := Path(name)) not in self.large:
            self.large[path] = path.read_bytes()
        return self.large[path]


class SavedState(Generic[T]):
    """The file is in the runtime's private folder, so the actor must stay on one machine."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._large: set[Path] = set()  # the files of large values that have been written

    def load(self) -> T | None:
        """None in the actor's first life. Raises `StorageError` if the last save failed."""
        try:
            pickled = self._path.read_bytes()
        except FileNotFoundError:
            return None
        if not pickled:
            raise StorageError(f"its state could not be saved in {self._path.parent}")
        unpickler = _Unpickler(pickled)
        state: T = unpickler.load()
        self._large = set(unpickler.large)
        return state

    def save(self, state: T) -> bool:
        """A failure empties the file, since an older state would bring back old apps or keys."""
        pickler = _Pickler(pickled := io.BytesIO(), self._path)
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
                os.truncate(self._path, 0)  # it needs neither space nor a file descriptor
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


NAMESPACE = "headway.serve"
CONTROLLER = "controller"
_OPTIONS = ControlOptions(max_task_retries=3)
"""A call is sent again after its actor's restart, but not for ever, in case it was the cause."""


def control(actor: ObjectRef, method: str, *args: Any) -> ObjectRef:
    return cast(ObjectRef, current_backend().call(actor, method, (args, {}), _OPTIONS))


def when_answered(answer: ObjectRef, callback: Callable[[ObjectRef], None]) -> None:
    """`callback` runs under the loop's lock. No task counts as waiting meanwhile."""
    current_backend().subscribe(answer, lambda: callback(answer))


def start_actor(cls: type, args: tuple[Any, ...], options: ActorOptions, label: str) -> ObjectRef:
    create, interface = current_backend().create_actor, ActorInterface(label, {})
    actor, _ = Context().run(create, RemoteCode(label, cls), (args, {}), options, interface)
    return actor


def shared_actor(cls: type, name: str, node: Literal["head", "here"]) -> ObjectRef:
    """The runtime's one actor of this name, which outlives the program that starts it.

    It is restarted whenever it dies, and each of its lives is given the same `SavedState`.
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
