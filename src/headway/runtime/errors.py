"""Carries an exception to another process, however awkward its class is."""

import pickle
import traceback
from contextlib import suppress
from functools import cache
from types import MemberDescriptorType
from typing import Any, NamedTuple

import cloudpickle

from headway.exceptions import RayTaskError

_PLUMBING = ("headway.runtime", "headway.deployments")
"""A traceback starts below the frames of these."""


class Failure(NamedTuple):
    """The text always arrives, whatever becomes of the exception itself."""

    text: str
    cause: bytes | None

    @staticmethod
    def of(name: str, error: BaseException) -> "Failure":
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_PLUMBING):
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        cause = error.cause if isinstance(error, RayTaskError) else error
        pickled = None if cause is None else _pickled(cause)
        return Failure(f"{name} failed:\n{text}".rstrip(), pickled)

    def rebuild(self) -> RayTaskError:
        error = RayTaskError(self.text)
        with suppress(Exception):  # the class may not exist here, or may forbid subclasses
            error.cause = cause = pickle.loads(self.cause or b"")
            if isinstance(cause, Exception):
                return _as_both(self.text, cause)
        return error


def _pickled(error: BaseException) -> bytes | None:
    with suppress(Exception):
        data: bytes = cloudpickle.dumps(error)
        if pickle.loads(data).args == error.args:
            return data
    # Its constructor takes other arguments than it keeps, or it holds something like a lock.
    with suppress(Exception):
        args = tuple(arg if _can_pickle(arg) else repr(arg) for arg in error.args)
        state = {name: value for name, value in vars(error).items() if _can_pickle(value)}
        return bytes(cloudpickle.dumps(_Parts(type(error), args, state)))
    return None


def _can_pickle(value: object) -> bool:
    try:
        pickle.loads(cloudpickle.dumps(value))
    except Exception:
        return False
    return True


class _Parts(NamedTuple):
    cls: type[BaseException]
    args: tuple[Any, ...]
    state: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _assemble, tuple(self)


def _assemble(cls: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    builtin = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error = builtin.__new__(cls, *args)
    error.args = args
    vars(error).update(state)
    return error


def _as_both(text: str, cause: Exception) -> RayTaskError:
    state = vars(cause) | {"cause": cause, "_remote_text": text}
    cls: type = type(cause)
    error: RayTaskError = _assemble(_joint_class(cls), cause.args, state)
    for base in type(cause).__mro__[:-3]:  # such as errno, which is kept outside the dict
        for name, member in vars(base).items():
            if isinstance(member, MemberDescriptorType):
                with suppress(AttributeError):
                    setattr(error, name, getattr(cause, name))
    return error


@cache
def _joint_class(cls: type) -> type[RayTaskError]:
    members = {
        "__str__": lambda self: self._remote_text,
        "__reduce__": lambda self: (_as_both, (self._remote_text, self.cause)),
        "__module__": RayTaskError.__module__,
    }
    return type(f"RayTaskError({cls.__name__})", (RayTaskError, cls), members)
