"""For values that cannot be pickled: giving them a serializer, and finding them."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from headway.runtime.rpc.reducers import set_serializer
from headway.runtime.rpc.serialization import ValuePickler


def register_serializer(
    cls: type, *, serializer: Callable[[Any], Any], deserializer: Callable[[Any], Any]
) -> None:
    """Sends an instance of exactly `cls` as `serializer(instance)`, from this process only.

    `deserializer` travels with the value, so the receiver registers nothing.
    """
    if not (isinstance(cls, type) and callable(serializer) and callable(deserializer)):
        raise TypeError("register_serializer takes a class and two functions")
    set_serializer(cls, lambda instance: (deserializer, (serializer(instance),)))


def deregister_serializer(cls: type) -> None:
    """Does nothing if `cls` has no serializer."""
    set_serializer(cls, None)


@dataclass(eq=False)
class FailureTuple:
    """An object that cannot be pickled, the names that lead to it, and what refers to it."""

    obj: Any
    path: tuple[str, ...]
    parent: Any


def inspect_serializability(
    base_obj: Any, name: str | None = None, depth: int = 3, print_file: IO[str] | None = None
) -> tuple[bool, set[FailureTuple]]:
    """Whether a value can be sent to a task, and what is in the way, up to `depth` references deep.

    Prints the path to each obstacle.
    """
    if _can_pickle(base_obj):
        return True, set()
    name = name or getattr(base_obj, "__name__", type(base_obj).__name__)
    failures = list(_obstacles(FailureTuple(base_obj, (name,), None), depth))
    for each in failures:
        print(f"{' > '.join(each.path)} cannot be pickled: {each.obj!r:.100}", file=print_file)
    return False, set(failures)


def _obstacles(found: FailureTuple, depth: int) -> Iterator[FailureTuple]:
    references = _references(found.obj) if depth > 0 else {}
    inner = {name: each for name, each in references.items() if not _can_pickle(each)}
    if not inner:
        yield found
    for name, each in inner.items():
        yield from _obstacles(FailureTuple(each, (*found.path, name), found.obj), depth - 1)


def _references(obj: Any) -> dict[str, Any]:
    if inspect.isfunction(obj):
        variables = inspect.getclosurevars(obj)
        return {**variables.globals, **variables.nonlocals}
    if isinstance(obj, dict | list | tuple):
        return {str(k): v for k, v in (obj.items() if isinstance(obj, dict) else enumerate(obj))}
    members = getattr(obj, "__dict__", {})
    return {name: members[name] for name in members.keys() - {"__dict__", "__weakref__"}}


def _can_pickle(value: object) -> bool:
    try:
        ValuePickler(lambda ref: (ref, (int, ()))).split(value)
    except Exception:
        return False
    return True
