"""What `bind` makes: deployments with their arguments, and the calls of a declared graph."""

import inspect
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NoReturn, Self

from headway.deployments.errors import NotAClass
from headway.deployments.options import MAX_ONGOING_REQUESTS, DeploymentOptions
from headway.deployments.specs import DeploymentTraits
from headway.runtime.api.graphs import GraphNode
from headway.runtime.core.batch_pool import batch_function
from headway.runtime.core.signatures import bare_signature, class_attribute

_USER_TRAITS = DeploymentTraits()


def deployment(target: Any = None, /, **options: Any) -> Any:
    """Makes a class or function a deployment. Use it bare, or with options."""
    if target is None:
        return partial(deployment, **options)
    if not (inspect.isclass(target) or inspect.isfunction(target)):
        raise TypeError(f"@deployment goes once on a class or a function; got {target!r:.60}")
    return Deployment(target, DeploymentOptions(name=target.__name__).updated(options))


class Deployment:
    def __init__(
        self,
        target: Callable[..., Any],
        options: DeploymentOptions,
        traits: DeploymentTraits = _USER_TRAITS,
    ) -> None:
        self.__doc__ = target.__doc__
        self.func_or_class = target
        self._settings = options
        self._traits = traits

    @property
    def name(self) -> str:
        return self._settings.name

    @property
    def num_replicas(self) -> int:
        return self._settings.num_replicas

    @property
    def user_config(self) -> Any:
        return self._settings.user_config

    @property
    def max_ongoing_requests(self) -> int:
        """If it was not given, a batch that is larger than this default raises it."""
        return self._settings.max_ongoing_requests or MAX_ONGOING_REQUESTS

    @property
    def max_queued_requests(self) -> int:
        return self._settings.max_queued_requests

    @property
    def ray_actor_options(self) -> dict[str, Any]:
        return dict(self._settings.ray_actor_options)

    @property
    def logging_config(self) -> dict[str, Any] | None:
        config = self._settings.logging_config
        return None if config is None else asdict(config)

    def options(self, **options: Any) -> Self:
        """The same code with other options."""
        changed = copy(self)
        changed._settings = self._settings.updated(options)
        return changed

    def bind(self, *args: Any, **kwargs: Any) -> "Application | CallNode":
        """For a class, gives its constructor's arguments. Bound deployments arrive as handles.

        A function bound without arguments is a deployment to call. With some, it is a graph's node.
        """
        target = self.func_or_class
        if not (inspect.isclass(target) or args or kwargs):
            return Application(self, (), {})
        _check_call(f"{self.name}.bind", target, 0, args, kwargs)
        if inspect.isclass(target):
            return Application(self, args, kwargs)
        return CallNode(Application(self, (), {}), "__call__", args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotAClass(f"{self.name} is a deployment: write serve.run({self.name}.bind(...))")

    def __mro_entries__(self, bases: object) -> NoReturn:
        raise NotAClass(f"{self.name} is a deployment: inherit from {self.name}.func_or_class")

    def __repr__(self) -> str:
        return f"Deployment(name={self.name})"

    def __getattr__(self, name: str) -> Any:
        """Gives the wrapped class's constants, static methods and class methods."""
        if name == "func_or_class" or name.startswith("__"):
            raise AttributeError(name)
        return class_attribute(self.func_or_class, name)


class Application(GraphNode):
    """A deployment with its constructor's arguments. `app.method.bind(...)` makes a node."""

    def __init__(
        self, deployment: Deployment, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        self._deployment = deployment
        self._args = args
        self._kwargs = kwargs

    def bind(self, *args: Any, **kwargs: Any) -> "CallNode":
        """A node that calls the deployment itself."""
        return self.__getattr__("__call__").bind(*args, **kwargs)

    def __getattr__(self, name: str) -> "_BindableMethod":
        if name.startswith("_") and name != "__call__":
            raise AttributeError(name)
        if method_of(self._deployment.func_or_class, name) is None:
            raise AttributeError(f"the deployment {self._deployment.name} has no method {name}")
        return _BindableMethod(self, name)


@dataclass(frozen=True)
class _BindableMethod:
    application: Application
    name: str

    def bind(self, *args: Any, **kwargs: Any) -> "CallNode":
        deployment = self.application._deployment
        target = deployment.func_or_class
        takes_self = inspect.isfunction(inspect.getattr_static(target, self.name, None))
        label = f"{deployment.name}.{self.name}.bind"
        _check_call(label, method_of(target, self.name), takes_self, args, kwargs)
        return CallNode(self.application, self.name, args, kwargs)

    def remote(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"it is not running yet: write serve.run(app).{self.name}.remote(...)")


@dataclass(frozen=True, eq=False)
class CallNode(GraphNode):
    """One call in a declared graph. Other nodes among its arguments stand for their results."""

    application: Application
    method: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


def method_of(target: Callable[..., Any], name: str) -> Any:
    """What a call of `name` on a deployment runs, unbound, or None."""
    if not inspect.isclass(target):
        return target if name == "__call__" else None
    if not any(name in vars(base) for base in target.__mro__):
        return None
    found = getattr(target, name)
    return found if callable(found) else None


def _check_call(
    label: str, target: Any, skip: int, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> None:
    pool = batch_function(target)
    if signature := bare_signature(pool.function if pool else target, skip=skip):
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{label}(): {error}") from None
