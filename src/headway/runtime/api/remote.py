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
        interface = ActorInterface(self._code.name, self._describe_methods())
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

    def _describe_methods(self) -> dict[str, MethodSpec]:
        actor = self._options
        is_concurrent = signatures.is_async_class(self._cls) or (actor.max_concurrency or 1) > 1
        if is_concurrent and actor.allow_out_of_order_execution is False:
            raise InvalidRequest(
                f"allow_out_of_order_execution cannot be False for {self._code.name}, which is "
                "async or has several threads",
                "allow_out_of_order_execution",
            )
        in_order = not (is_concurrent or actor.allow_out_of_order_execution)
        defaults = MethodOptions(max_task_retries=actor.max_task_retries, in_order=in_order)
        methods = dict.fromkeys(signatures.BUILT_IN_METHODS, MethodSpec(defaults, None))
        for name, function in signatures.methods_of(self._cls).items():
            returns = {"num_returns": "streaming"} if signatures.is_generator(function) else {}
            options = defaults.updated(returns).updated(getattr(function, "_headway_options", {}))
            if options.concurrency_group not in actor.concurrency:
                raise InvalidRequest(
                    f"{name} is in the concurrency_group {options.concurrency_group!r}, which "
                    f"is not among the concurrency_groups of {self._code.name}",
                    "concurrency_group",
                )
            takes_self = inspect.isfunction(inspect.getattr_static(self._cls, name))
            pool = batch_function(function)
            signature = signatures.bare_signature(
                pool.function if pool else function, skip=takes_self
            )
            methods[name] = MethodSpec(options, signature)
        return methods


class ActorHandle:
    """Calls an actor: `handle.method.remote(...)`. It can be passed to tasks and other actors."""

    def __init__(self, ref: ObjectRef, interface: ActorInterface) -> None:
        self._ref = ref
        self._interface = interface

    @property
    def _actor_id(self) -> ActorID:
        return ActorID(self._ref.hex().zfill(32))

    def __getattr__(self, name: str) -> "ActorMethod":
        spec = self._spec(name)
        found = vars(self)[name] = ActorMethod(self._ref, name, spec)
        return found

    def __class_getitem__(cls, actor_class: object) -> type[Self]:
        """For annotations, such as `ActorHandle[Counter]`."""
        return cls

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorHandle, (self._ref, self._interface)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and self._actor_id == other._actor_id

    def __hash__(self) -> int:
        return hash(self._actor_id)

    def __repr__(self) -> str:
        return f"Actor({self._interface.class_name}, {self._actor_id.hex()})"

    def _spec(self, name: str) -> MethodSpec:
        class_name, methods = self._interface
        if name not in methods:
            raise AttributeError(f"the actor class {class_name} has no method {name}")
        return methods[name]


class WeakActorHandle(ActorHandle):
    """From `get_actor` or `current_actor`. As in Ray, it does not keep the actor alive."""

    def __init__(
        self, address: str, id: int, name: str, namespace: str, interface: ActorInterface
    ) -> None:
        self._address = address  # which a process that has no runtime joins
        self._identity = id, name, namespace
        self._interface = interface
        self._weak_ref: ObjectRef | None = None
        self._checkers: dict[str, CallChecker] = {}

    @property
    def _ref(self) -> ObjectRef:  # type: ignore[override]
        """This process's counted ref if it has one, so that the actor outlasts the calls made."""
        backend = current_backend(self._address)
        if held := backend.held_actor(self._identity[0]):
            return held
        self._weak_ref = self._weak_ref or backend.weak_actor(*self._identity)
        return self._weak_ref

    @property
    def _actor_id(self) -> ActorID:
        return ActorID(f"{self._identity[0]:032x}")

    def __getattr__(self, name: str) -> "ActorMethod":
        """Makes the method anew each time, since it holds a ref."""
        spec = self._spec(name)
        found = ActorMethod(self._ref, name, spec)
        found._checker = self._checkers.setdefault(name, found._checker)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakActorHandle, (self._address, *self._identity, self._interface)


class ActorMethod:
    def __init__(self, actor: ObjectRef, name: str, method: MethodSpec) -> None:
        self._actor = actor
        self._name = name
        self._options = method.options
        self._checker = CallChecker(name, method.signature)

    def remote(self, *args: Any, **kwargs: Any) -> Any:
        """One caller's calls of one priority and tenant start in the order that they were made.
        If the actor is async or has threads, they pass a call whose arguments are not ready."""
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
