"""What `@remote` makes: remote functions, actor classes, and the handles of actors."""

import inspect
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any, NoReturn, Self, TypeVar

from headway.exceptions import InvalidRequest
from headway.runtime.api.dag import ClassNode, FunctionNode, split_node
from headway.runtime.api.returns import SPECIAL_RETURNS, call_special, collect_task, submit_special
from headway.runtime.backend import ActorInterface, MethodSpec, RemoteCode
from headway.runtime.core import signatures
from headway.runtime.core.batch_pool import batch_function
from headway.runtime.core.signatures import CallChecker
from headway.runtime.ids import ActorID
from headway.runtime.options import ActorOptions, MethodOptions, TaskOptions
from headway.runtime.refs import ObjectRef
from headway.runtime.session import current_backend

F = TypeVar("F", bound=Callable[..., Any])


class RemoteFunction:
    """A function that runs as a task: `function.remote(...)`."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        name = getattr(function, "__name__", type(function).__name__)
        if signatures.is_async(function):
            raise TypeError(
                f"{name} is async, which only an actor's methods may be; "
                "make it a plain function that calls asyncio.run"
            )
        self.__doc__ = function.__doc__
        self._code = RemoteCode(name, function)
        self._collecting = RemoteCode(name, partial(collect_task, name, function))
        self._checker = CallChecker(name, signatures.bare_signature(function))
        streams = signatures.is_generator(function)
        self._options = TaskOptions(num_returns="streaming" if streams else 1).updated(options)

    def remote(self, *args: Any, **kwargs: Any) -> Any:
        """Submits a task. Returns a ref, a list of `num_returns` refs, or a generator of refs.

        An argument that is a ref arrives as its value. A ref inside an argument stays a ref.
        """
        arguments = self._checker.check(args, kwargs)
        if self._options.num_returns in SPECIAL_RETURNS:
            return submit_special(self._code, self._collecting, arguments, self._options)
        return current_backend().submit(self._code, arguments, self._options)

    def bind(self, *args: Any, **kwargs: Any) -> FunctionNode:
        """A node of a graph, which `execute` submits."""
        return FunctionNode(self, args, kwargs)

    def options(self, **options: Any) -> Self:
        changed = copy(self)
        changed._options = self._options.updated(options)
        return changed

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._code.name
        raise TypeError(f"{name} is remote: write {name}.remote(...), not {name}(...)")


def method(**options: Any) -> Callable[[F], F]:
    """Sets the default options of an actor's method: `@headway.method(num_returns=2)`."""
    MethodOptions().updated(options)

    def mark(function: F) -> F:
        vars(function)["_headway_options"] = options
        return function

    return mark


class ActorClass:
    """A class whose instances are actors: `cls.remote(...)`."""

    def __init__(self, cls: type, options: Mapping[str, Any]) -> None:
        self.__doc__ = cls.__doc__
        self._cls = cls
        self._code = RemoteCode(cls.__name__, cls)
        self._checker = CallChecker(cls.__name__, signatures.bare_signature(cls))
        self._options = ActorOptions().updated(options)

    def remote(self, *args: Any, **kwargs: Any) -> "ActorHandle":
        """Starts an actor in a process of its own. It ends with its last handle."""
        if self._options.get_if_exists and not self._options.name:
            raise InvalidRequest("get_if_exists needs a name", "name")
        arguments = self._checker.check(args, kwargs)
        methods = signatures.methods_of(self._cls).items()
        interface = ActorInterface(self._code.name, {n: self._describe(n, m) for n, m in methods})
        backend = current_backend()
        return ActorHandle(*backend.create_actor(self._code, arguments, self._options, interface))

    def bind(self, *args: Any, **kwargs: Any) -> ClassNode:
        """A node of a graph, whose `execute` starts the actor."""
        return ClassNode(self, args, kwargs)

    def options(self, **options: Any) -> Self:
        changed = copy(self)
        changed._options = self._options.updated(options)
        return changed

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._code.name
        raise TypeError(f"{name} is an actor class: write {name}.remote(...), not {name}(...)")

    def __getattr__(self, name: str) -> Any:
        """Constants and static methods are the class's."""
        if name == "_cls" or name.startswith("__"):
            raise AttributeError(name)
        return signatures.class_attribute(self._cls, name)

    def __mro_entries__(self, bases: object) -> NoReturn:
        raise TypeError(
            f"{self._code.name} is an actor class and cannot be a base; inherit from a plain class"
        )

    def _describe(self, name: str, function: Callable[..., Any]) -> MethodSpec:
        options = MethodOptions(
            num_returns="streaming" if signatures.is_generator(function) else 1,
            max_task_retries=self._options.max_task_retries,
        ).updated(getattr(function, "_headway_options", {}))
        takes_self = inspect.isfunction(inspect.getattr_static(self._cls, name))
        pool = batch_function(function)
        function = pool.function if pool else function
        return MethodSpec(options, signatures.bare_signature(function, skip=takes_self))


class ActorHandle:
    """Calls an actor: `handle.method.remote(...)`. It can be passed to tasks and other actors."""

    def __init__(self, ref: ObjectRef, interface: ActorInterface) -> None:
        self._ref = ref
        self._interface = interface

    @property
    def _actor_id(self) -> ActorID:
        return ActorID(self._ref.hex().zfill(32))

    def __getattr__(self, name: str) -> "ActorMethod":
        class_name, methods = self._interface
        if name not in methods:
            raise AttributeError(f"the actor class {class_name} has no method {name}")
        found = vars(self)[name] = ActorMethod(self._ref, name, methods[name])
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorHandle, (self._ref, self._interface)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and self._ref == other._ref

    def __hash__(self) -> int:
        return hash(self._ref)

    def __repr__(self) -> str:
        return f"Actor({self._interface.class_name}, {self._ref.hex()})"


class ActorMethod:
    def __init__(self, actor: ObjectRef, name: str, method: MethodSpec) -> None:
        self._actor = actor
        self._name = name
        self._options = method.options
        self._checker = CallChecker(name, method.signature)

    def remote(self, *args: Any, **kwargs: Any) -> Any:
        """One caller's calls of one priority and tenant start in the order that they were made."""
        arguments = self._checker.check(args, kwargs)
        if self._options.num_returns in SPECIAL_RETURNS:
            return call_special(self._actor, self._name, arguments, self._options)
        return current_backend().call(self._actor, self._name, arguments, self._options)

    def bind(self, *args: Any, **kwargs: Any) -> Any:
        """A node of a graph, or a list of `num_returns` nodes."""
        return split_node(FunctionNode(self, args, kwargs), self._options.num_returns)

    def options(self, **options: Any) -> Self:
        changed = copy(self)
        changed._options = self._options.updated(options)
        return changed

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._name
        raise TypeError(f"{name} is remote: write actor.{name}.remote(...), not actor.{name}(...)")
