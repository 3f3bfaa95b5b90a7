"""Inspects the functions and classes that users make remote."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from inspect import Parameter, Signature
from typing import Any

from headway.runtime.backend import Arguments


def bare_signature(target: Callable[..., Any], *, skip: int = 0) -> Signature | None:
    """A picklable signature, without annotations, default values or the first `skip` parameters.

    None if Python cannot tell, as for some built-ins.
    """
    try:
        parameters = list(inspect.signature(target, follow_wrapped=False).parameters.values())
    except (TypeError, ValueError):
        return None
    if parameters and parameters[0].kind is not Parameter.VAR_POSITIONAL:
        del parameters[:skip]
    defaults = [p.empty if p.default is p.empty else None for p in parameters]
    pairs = zip(parameters, defaults, strict=True)
    return Signature([Parameter(p.name, p.kind, default=default) for p, default in pairs])


def is_generator(function: object) -> bool:
    return inspect.isgeneratorfunction(function) or _is_async_generator(function)


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or _is_async_generator(function)


def _is_async_generator(function: object) -> bool:
    """A streaming batch is a plain function that queues its item and returns an async generator."""
    pool = getattr(function, "_headway_batch", None)
    return inspect.isasyncgenfunction(pool.function if pool else function)


class CallChecker:
    """Raises for a wrong call where it is made, and not later in a worker.

    Binding a signature is slow, so each shape of call is checked only once.
    """

    def __init__(self, name: str, signature: Signature | None) -> None:
        self._name = name
        self._signature = signature
        self._passed: set[object] = set()

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        shape = (len(args), *kwargs) if kwargs else len(args)
        if self._signature is not None and shape not in self._passed:
            try:
                self._signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{self._name}.remote(): {error}") from None
            if len(self._passed) < 64:
                self._passed.add(shape)
        return args, kwargs


def is_async_class(cls: Any) -> bool:
    return is_async(cls.__init__) or any(map(is_async, methods_of(cls).values()))


BUILT_IN_METHODS: dict[str, Callable[..., Any]] = {
    "__ray_ready__": lambda self: True,
    "__ray_call__": lambda self, function, /, *args, **kwargs: function(self, *args, **kwargs),
    "__ray_terminate__": lambda self: sys.exit(0),
}
"""What every actor has, as in Ray."""


def methods_of(cls: type) -> dict[str, Callable[..., Any]]:
    members = inspect.getmembers(cls, lambda m: inspect.isfunction(m) or inspect.ismethod(m))
    return {name: member for name, member in members if name != "__init__"}


def bind_method(member: Any, instance: object) -> Any:
    """A class's member as `instance` would get it, had it no attribute of that name."""
    bind = getattr(type(member), "__get__", None)  # a method that is bound already has none
    return bind(member, instance, type(instance)) if bind else member


def class_attribute(cls: Any, name: str) -> Any:
    """`__getattr__` for a wrapper that has taken a class's name.

    Functions come wrapped. If cloudpickle found one through the wrapper, it would pickle the
    function by name and its class by value, and the two would no longer share their globals.
    """
    found = getattr(cls, name)
    return partial(found) if inspect.isfunction(found) else found
