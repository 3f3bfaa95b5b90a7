"""How an exception of user code keeps its type and details on the way back to the caller."""

import io
import pickle
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from threading import Thread
from typing import Any, NamedTuple

import cloudpickle

from headway.exceptions import RayTaskError
from headway.runtime.rpc.reducers import (
    Reduced,
    exception_slots,
    fill_exception,
    new_exception,
    pickles_itself,
    reduce_exception,
    reduce_special,
)

DEPTH = 4
"""How far into an exception's fields the search for what cannot be pickled goes."""
BODY_BYTES, BODY_SECONDS = 1 << 20, 1.0
"""The limits on reading the body of urllib's `HTTPError`."""


def pickle_exception(error: BaseException) -> bytes | None:
    """A field that cannot be pickled becomes its repr. None if even the class cannot be."""
    with suppress(Exception):
        data, copy = _round_trip(error)
        if not pickles_itself(type(error)) or (type(copy), str(copy)) == (type(error), str(error)):
            return data
    with suppress(Exception):
        return _round_trip(_taken_apart(error, DEPTH))[0]
    return None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        return reduce_special(obj) or super().reducer_override(obj)


def _round_trip(value: object) -> tuple[bytes, Any]:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue(), pickle.loads(file.getvalue())


class _Recipe(NamedTuple):
    """Unpickles as what its recipe makes."""

    reduced: Reduced

    def __reduce__(self) -> Reduced:
        return self.reduced


def _portable(value: Any, depth: int) -> Any:
    """The value if it can be pickled, or else as much of it as can."""
    with suppress(Exception):
        _round_trip(value)
        return value
    if depth:
        with suppress(Exception):
            _round_trip(parts := _taken_apart(value, depth - 1))
            return parts
    return repr(value)


def _taken_apart(value: Any, depth: int) -> Any:
    keep = partial(_portable, depth=depth)
    if _is_a(value, "pydantic_core", "ValidationError"):
        return _Recipe((_validation_error, (type(value), value.title, keep(value.errors()))))
    if _is_a(value, "urllib.error", "HTTPError"):
        fields = value.url, value.code, value.msg, value.hdrs, io.BytesIO(_read_body(value))
        return _Recipe((type(value), fields))
    if isinstance(value, BaseException):
        return _Recipe(reduce_exception(value, keep))
    if isinstance(value, Mapping):
        return {key: keep(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(keep, value))
    if isinstance(value, tuple):  # a named one
        return _Recipe((tuple.__new__, (type(value), list(map(keep, value)))))
    return repr(value)


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _validation_error(cls: Any, title: str, errors: list[dict[str, Any]]) -> Any:
    """pydantic's own pickle fails for an error of a custom type, such as a bad email address."""
    from pydantic_core import PydanticCustomError

    def details(error: dict[str, Any]) -> dict[str, Any]:
        if "url" in error:  # only pydantic's own types have one
            return error
        return error | {"type": PydanticCustomError(error["type"], error["msg"], error.get("ctx"))}

    return cls.from_exception_data(title, list(map(details, errors)))


def _read_body(error: Any) -> bytes:
    """The error holds an open connection, whose server may never finish its reply."""
    body: list[bytes] = []

    def read() -> None:
        with suppress(Exception):
            body.append(error.read(BODY_BYTES))

    reader = Thread(target=read, daemon=True)
    reader.start()
    reader.join(BODY_SECONDS)
    return b"".join(body)


def joint_error(cause: Exception) -> RayTaskError | None:
    """A `RayTaskError` that is also an instance of the cause's class, with all its fields.

    A class that forbids subclasses is stood in for by its nearest base that allows them.
    """
    base: type
    for base in type(cause).__mro__:
        if Exception not in base.__mro__:
            continue
        with suppress(Exception):
            error: RayTaskError = _instance_like(cause, _joint_class(base))
            fill_exception(error, (vars(cause), exception_slots(cause)))
            return error
    return None


def _instance_like(cause: Exception, cls: Any) -> Any:
    if _is_a(cause, "pydantic_core", "ValidationError"):
        error: Any = cause
        return _validation_error(cls, error.title, error.errors())
    if isinstance(cause, ExceptionGroup):
        return new_exception(cls, (cause.message, list(cause.exceptions)))
    with suppress(TypeError):  # a class written in C needs its arguments
        return new_exception(cls, cause.args)
    return cls(*cause.__reduce__()[1])


@cache
def _joint_class(cls: type) -> type[RayTaskError]:
    members = {
        "__str__": lambda self: self._failure.text,
        "__reduce__": lambda self: (type(self._failure).rebuild, (self._failure,)),
        "__module__": RayTaskError.__module__,
    }
    return type(f"RayTaskError({cls.__name__})", (RayTaskError, cls), members)
