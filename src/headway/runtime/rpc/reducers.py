"""How to pickle what cloudpickle gets wrong: a script's decorated helpers, exceptions, data frames,
and the classes that a user has given a serializer."""

import copyreg
import functools
import sys
import typing
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

import cloudpickle

Reduced = tuple[Any, ...]
"""What `__reduce__` returns."""

Reducer = Callable[[Any], Reduced | None]

_serializers: dict[type, Reducer] = {}


def set_serializer(cls: type, reducer: Reducer | None) -> None:
    """For instances of exactly `cls`, in this process. None removes it."""
    if reducer:
        _serializers[cls] = reducer
    else:
        _serializers.pop(cls, None)
    reducer_for.cache_clear()


def reduce_special(obj: object) -> Reduced | None:
    """For a pickler's `reducer_override`. None leaves the object to cloudpickle."""
    cls: type = type(obj)
    return reducer(obj) if (reducer := reducer_for(cls)) else None


@functools.lru_cache(maxsize=512)
def reducer_for(cls: type) -> Reducer | None:
    if reducer := _serializers.get(cls) or _REDUCERS.get(cls):
        return reducer
    if issubclass(cls, BaseException):
        return None if pickles_itself(cls) else reduce_exception
    frames = getattr(sys.modules.get("pandas.core.generic"), "NDFrame", ())
    return _reduce_frame if issubclass(cls, frames) else None


def _is_importable(obj: Any, name: str) -> bool:
    """Whether another process finds the object by its name. It never runs the program's script."""
    module = obj.__module__
    by_value = ["__main__", *cloudpickle.list_registry_pickle_by_value()]
    if any(f"{module}.".startswith(f"{each}.") for each in by_value):
        return False
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found is obj


def _reduce_cached(cached: Any) -> Reduced | None:
    """Without its cached results, so each process fills a cache of its own."""
    if _is_importable(cached, getattr(cached, "__qualname__", "")):
        return None
    state = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    return _cached, (cached.__wrapped__, cached.cache_parameters()), state


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _reduce_cached_property(descriptor: "functools.cached_property[Any]") -> Reduced:
    """Without the lock that Python 3.11 gives it."""
    return type(descriptor), (descriptor.func,), {"attrname": descriptor.attrname}


_DISPATCHER_CODE = functools.singledispatch(repr).__code__  # type: ignore[attr-defined]


def _reduce_function(function: Any) -> Reduced | None:
    """A `singledispatch` function is made again, since its cache has weak references."""
    if function.__code__ is not _DISPATCHER_CODE or _is_importable(function, function.__qualname__):
        return None
    names = {name: getattr(function, name) for name in ("__module__", "__qualname__", "__doc__")}
    state = names, dict(function.registry)
    return functools.singledispatch, (function.__wrapped__,), state, None, None, _register_all


def _register_all(function: Any, state: tuple[dict[str, Any], dict[type, Any]]) -> None:
    names, registry = state
    for name, value in names.items():
        setattr(function, name, value)
    for cls, implementation in registry.items():
        function.register(cls, implementation)


def _reduce_dispatch_method(method: Any) -> Reduced:
    return type(method), (method.func,), {"dispatcher": method.dispatcher}


def _reduce_type_name(obj: Any) -> Reduced | None:
    """These pickle as their names, and a function's annotations take them along."""
    if _is_importable(obj, obj.__name__):
        return None
    definition = [getattr(obj, n) for n in ("__supertype__", "__value__") if hasattr(obj, n)]
    return type(obj), (obj.__name__, *definition)


_TYPE_NAMES = "NewType", "ParamSpec", "TypeVarTuple", "TypeAliasType"
_REDUCERS: dict[type, Reducer] = {
    FunctionType: _reduce_function,
    type(functools.cache(repr)): _reduce_cached,
    functools.cached_property: _reduce_cached_property,
    functools.singledispatchmethod: _reduce_dispatch_method,
    **{getattr(typing, name): _reduce_type_name for name in _TYPE_NAMES if hasattr(typing, name)},
}


def _reduce_frame(frame: Any) -> Reduced | None:
    """A DataFrame's or Series's columns arrive as read-only views, so a write must copy them."""
    match frame.__reduce_ex__(5):
        case create, arguments, dict(state), None, None:
            return create, arguments, state, None, None, _restore_frame
    return None  # a subclass has its own way


def _restore_frame(frame: Any, state: Any) -> None:
    frame.__setstate__(state)
    if int(sys.modules["pandas"].__version__.partition(".")[0]) >= 3:
        # pandas copies a block on the first write if anything else refers to it. Saying that
        # something does takes a call that is not public, so without it the copy is made now.
        with suppress(AttributeError, TypeError):
            for block in frame._mgr.blocks:
                block.refs.add_index_reference(_restore_frame)
            return
    vars(frame).update(vars(frame.copy()))


_UNCOPIED = [
    (BaseExceptionGroup, ["message", "exceptions"]),  # `new_exception` sets them
    (AttributeError, ["obj"]),  # which can be anything, of any size
]


def pickles_itself(cls: type[BaseException]) -> bool:
    """Whether an exception's class has its own way to be pickled, or keeps state out of sight."""
    methods = "__reduce__", "__reduce_ex__", "__setstate__"
    own = [base for base in cls.__mro__ if base.__module__ != "builtins"]
    has_own_way = any(name in vars(base) for base in own for name in methods)
    return has_own_way or cls in copyreg.dispatch_table or _native_base(cls) in own


def reduce_exception(error: BaseException, keep: Callable[[Any], Any] = lambda x: x) -> Reduced:
    """By the exception's fields, each passed through `keep`. Python would call the constructor
    with `args`, which are seldom the arguments that it takes."""
    state = {name: keep(value) for name, value in vars(error).items()}
    slots = {name: keep(value) for name, value in exception_slots(error).items()}
    arguments = type(error), tuple(map(keep, error.args))
    if isinstance(error, BaseExceptionGroup):
        arguments = type(error), (error.message, list(map(keep, error.exceptions)))
    return new_exception, arguments, (state, slots), None, None, fill_exception


def exception_slots(error: BaseException) -> dict[str, Any]:
    """The fields that are not in its dict, such as `errno`."""
    skipped = {"args", *(n for cls, names in _UNCOPIED if isinstance(error, cls) for n in names)}
    slots = {}
    for base in type(error).__mro__:
        for name, member in vars(base).items():
            is_slot = isinstance(member, MemberDescriptorType | GetSetDescriptorType)
            if is_slot and not (name in skipped or name.startswith("__")):
                with suppress(AttributeError):  # it has not been set
                    value = member.__get__(error)
                    # An `OSError` would print a `filename2` that was set to None.
                    if value is not None or base.__module__ != "builtins":
                        slots[name] = value
    return slots


def new_exception(cls: type[BaseException], args: tuple[Any, ...]) -> Any:
    """Runs none of the class's Python code."""
    base = _native_base(cls)
    error = base.__new__(cls, *args) if issubclass(cls, BaseExceptionGroup) else base.__new__(cls)
    vars(BaseException)["args"].__set__(error, args)
    return error


def fill_exception(error: BaseException, fields: tuple[dict[str, Any], dict[str, Any]]) -> None:
    state, slots = fields
    vars(error).update(state)
    for name, value in slots.items():
        with suppress(AttributeError):  # it is read-only
            object.__setattr__(error, name, value)


def _native_base(cls: type[BaseException]) -> type[BaseException]:
    """The class, written in C, that allocates an instance."""
    while isinstance(vars(cls).get("__new__", staticmethod(cls)), staticmethod):
        cls = typing.cast(type[BaseException], cls.__base__)
    return cls
