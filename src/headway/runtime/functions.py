"""Remote functions."""

import inspect
from collections.abc import Callable, Mapping
from copy import copy
from typing import Any, NoReturn, Self

from headway.runtime.backend import Code
from headway.runtime.options import TaskOptions
from headway.runtime.session import current_backend
from headway.runtime.signatures import CallChecker, bare_signature, is_generator


class RemoteFunction:
    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        name = getattr(function, "__name__", type(function).__name__)
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"{name} is async, which only an actor's methods may be; "
                "make it a plain function that calls asyncio.run"
            )
        self.__doc__ = function.__doc__
        self._code = Code(name, function)
        self._checker = CallChecker(name, bare_signature(function))
        streams = is_generator(function)
        self._options = TaskOptions(num_returns="streaming" if streams else 1).updated(options)

    def remote(self, *args: Any, **kwargs: Any) -> Any:
        """Submits a task. Returns a ref, a list of `num_returns` refs, or a generator of refs.

        An argument that is a ref arrives as its value. A ref inside an argument stays a ref.
        """
        arguments = self._checker.check(args, kwargs)
        return current_backend().submit(self._code, arguments, self._options)

    def options(self, **options: Any) -> Self:
        """The same function with other options."""
        changed = copy(self)
        changed._options = self._options.updated(options)
        return changed

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._code.name
        raise TypeError(f"{name} is remote: write {name}.remote(...), not {name}(...)")
