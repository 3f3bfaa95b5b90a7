"""How values, exceptions and code travel between processes.

A small value goes inside a message, and a large one goes as a file (see `object_files`).
"""

import io
import marshal
import os
import pickle
import sys
import sysconfig
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from headway import exceptions
from headway.exceptions import HeadwayError, RayTaskError
from headway.runtime.refs import ObjectRef
from headway.runtime.rpc.failures import joint_error, pickle_exception
from headway.runtime.rpc.object_files import Pieces, map_file, remove_file
from headway.runtime.rpc.reducers import reducer_for

INLINE_BYTES = 100 << 10
ALIGNMENT = 64
PLAIN = frozenset([int, float, bool, str, bytes, type(None)])
"""Types that the standard pickler, which is quicker to start, gets right."""


class SerializedObject(NamedTuple):
    """A value that is more than one small pickle."""

    content: bytes | str
    """The parts end to end, or the path of the file that holds them."""
    parts: tuple[tuple[int, int, bool], ...]
    """Each part's start and end, and whether it may be written. The first part is the pickle."""
    refs: tuple[int, ...]
    """The ids of the refs inside the value, whose objects must outlive it."""


class SerializedError(NamedTuple):
    """The value of work that failed. Unpacking it raises."""

    pickled: bytes

    @staticmethod
    def of(error: "HeadwayError | TaskFailure") -> "SerializedError":
        return SerializedError(pickle.dumps(error))

    def text(self) -> str:
        """The message, without unpickling any user-defined class."""
        error = pickle.loads(self.pickled)
        return error.text if isinstance(error, TaskFailure) else str(error)

    def exception(self) -> Exception:
        error = pickle.loads(self.pickled)
        return error.rebuild() if isinstance(error, TaskFailure) else error


class BackendObject(ABC):
    """A value whose lifetime, and that of the refs inside it, Ray manages."""

    __slots__ = ()

    @abstractmethod
    def unpack(self) -> Any: ...


Value = bytes | tuple | SerializedObject | SerializedError | BackendObject  # type: ignore[type-arg]
"""Bytes are one small pickle. A plain tuple is a `PlainItem`, which is its own value."""
Parts = list[tuple[memoryview, bool]]
"""A pickle and its buffers, each with whether its reader may write to it."""


def refs_in(value: Value) -> tuple[int, ...]:
    return value.refs if type(value) is SerializedObject else ()


def needs_counting(value: Value | None) -> bool:
    """Whether a value has a file or nested refs, which only the coordinator can count."""
    return type(value) is SerializedObject and (isinstance(value.content, str) or bool(value.refs))


def free(value: Value) -> None:
    """Removes a value's file. A process that has mapped the file keeps its mapping."""
    if type(value) is SerializedObject and isinstance(value.content, str):
        remove_file(value.content)


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps arrays and tensors out of the pickle, and notes the refs that it meets."""

    def __init__(self, reduce_ref: Callable[[Any], tuple[Any, Any]]) -> None:
        """`reduce_ref` gives the ref to note, and how to restore it."""
        self._file = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        self._writable: list[pickle.PickleBuffer] = []
        self.refs: list[Any] = []
        self._reduce_ref = reduce_ref
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL, self._buffers.append)

    def reducer_override(self, obj: Any) -> Any:
        cls: type = type(obj)
        if (reducer := reducer_for(cls)) and (special := reducer(obj)):
            return special
        if ObjectRef in cls.__mro__:
            ref, reduced = self._reduce_ref(obj)
            self.refs.append(ref)
            return reduced
        if cls is CodeType:
            return reduce_code(obj)
        torch = sys.modules.get("torch")
        if torch and cls is torch.Tensor and _is_mappable(obj):
            flat = obj.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
            self._writable.append(pickle.PickleBuffer(flat.view(torch.uint8).numpy()))
            return _tensor, (self._writable[-1], obj.dtype, tuple(obj.shape), obj.requires_grad)
        return super().reducer_override(obj)

    def split(self, value: object) -> bytes | Parts:
        """Pickles a value. One small pickle, with no buffers or refs, comes as bytes."""
        self.dump(value)
        data = self._file.getvalue()
        if not (self._buffers or self.refs) and len(data) <= INLINE_BYTES:
            return data
        writable = set(map(id, self._writable))
        return [(memoryview(data), False), *((b.raw(), id(b) in writable) for b in self._buffers)]


def wrap(
    views: Parts, refs: tuple[int, ...], store: Callable[[Pieces, int], str | None]
) -> SerializedObject:
    """Joins the parts of a value. `store` writes a large one to a file, or declines with None."""
    pieces: list[bytes | memoryview] = []
    parts, size = [], 0
    for view, may_write in views:
        padding = -size % ALIGNMENT
        pieces += [bytes(padding), view]
        parts.append((size + padding, size + padding + len(view), may_write))
        size = parts[-1][1]
    path = store(pieces, size) if size > INLINE_BYTES else None
    return SerializedObject(path or b"".join(pieces), tuple(parts), refs)


def unpack(value: Value) -> Any:
    """No reader sees another's changes: arrays are read-only, tensors and frames copy on write."""
    if type(value) is bytes:
        return pickle.loads(value)
    if type(value) is tuple:
        return value
    if isinstance(value, SerializedError):
        raise value.exception()
    if not isinstance(value, SerializedObject):
        return value.unpack()  # type: ignore[union-attr]
    content = value.content
    if not isinstance(content, bytes):
        memory = memoryview(map_file(content))
    elif len(value.parts) > 1:
        memory = aligned_copy(content)
    else:
        return pickle.loads(content)
    data, *buffers = (
        memory[start:end] if writable else memory[start:end].toreadonly()
        for start, end, writable in value.parts
    )
    return pickle.loads(data, buffers=buffers)


def aligned_copy(data: bytes | memoryview) -> memoryview:
    """A writable copy that starts on a 64-byte boundary, where SIMD code wants its arrays."""
    import ctypes  # which NumPy has loaded, and a worker that gets no arrays need not

    room = bytearray(len(data) + ALIGNMENT)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(room)) % ALIGNMENT
    copy = memoryview(room)[start : start + len(data)]
    copy[:] = data
    return copy


def _is_mappable(tensor: Any) -> bool:
    is_dense = tensor.layout is sys.modules["torch"].strided
    is_special = tensor.is_quantized or tensor.is_nested
    return tensor.is_cpu and is_dense and not is_special and tensor.numel() > 0


def _tensor(buffer: memoryview, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    import torch

    return torch.frombuffer(buffer, dtype=dtype).reshape(shape).requires_grad_(requires_grad)


_HIDDEN = ("headway.runtime", "headway.deployments")
"""A remote traceback omits the outermost frames that are in these packages."""


class TaskFailure(NamedTuple):
    """An exception of user code. Its text always arrives, even if it cannot be unpickled."""

    text: str
    cause: bytes | None
    name: str
    pid: int

    @staticmethod
    def of(name: str, error: BaseException) -> "TaskFailure":
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_HIDDEN):
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        cause = error.cause if isinstance(error, RayTaskError) else error
        pickled = None if cause is None else pickle_exception(cause)
        return TaskFailure(f"{name} failed:\n{text}".rstrip(), pickled, name, os.getpid())

    def rebuild(self) -> RayTaskError:
        cause = None
        with suppress(Exception):  # the class may not exist here
            cause = pickle.loads(self.cause or b"")
        error = joint_error(cause) if isinstance(cause, Exception) else None
        error = RayTaskError(self.text) if error is None else error
        details = {"function_name": self.name, "traceback_str": self.text, "pid": self.pid}
        fields = vars(error)
        for name in details.keys() - dir(cause):  # the cause's own `pid` means something else
            fields[name] = details[name]
        fields.update(cause=cause, _failure=self)
        return error


_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(exceptions.__file__).parent),  # Headway itself, in an editable install
)


def users_file(module: object) -> str | None:
    """The file of a module that the user may edit, or None for an installed module."""
    # Through the dict, because asking a lazy module for an attribute imports more.
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return file if isinstance(file, str) and not file.startswith(_INSTALLED) else None


def reduce_code(code: CodeType) -> tuple[Any, ...]:
    """For a pickler. cloudpickle would drop the file's name, which tracebacks need."""
    return marshal.loads, (marshal.dumps(code),)
