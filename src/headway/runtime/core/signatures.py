"""Catches a wrong call where it is made, not later in a worker."""

import inspect
from collections.abc import Callable
from functools import partial
from inspect import Parameter, Signature
from typing import Any

from headway.runtime.backend import Arguments


def bare_signature(target: Callable[..., Any], *, skip: int = 0) -> Signature | None:
    """Without its first `skip` parameters. None where Python cannot tell, as for some built-ins."""
    try:
        parameters = list(inspect.signature(target, follow_wrapped=False).parameters.values())
    except (TypeError, ValueError):
        return None
    if parameters and parameters[0].kind is not Parameter.VAR_POSITIONAL:
        del parameters[:skip]
    return Signature(
        [
            Parameter(p.name, p.kind, default=p.empty if p.default is p.empty else None)
            for p in parameters
        ]
    )


def is_generator(function: object) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


class CallChecker:
    """Binding is slow, so each shape of call is checked once."""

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


def methods_of(cls: type) -> dict[str, Callable[..., Any]]:
    """Those that a handle can call."""
    members = inspect.getmembers(cls, lambda m: inspect.isfunction(m) or inspect.ismethod(m))
    return {name: member for name, member in members if name != "__init__"}


def class_attribute(cls: Any, name: str) -> Any:
    """For a wrapper that has taken a class's name. If cloudpickle could find a function through
    it, it would pickle that by name and the class by value, and so part them."""
    found = getattr(cls, name)
    return partial(found) if inspect.isfunction(found) else found
