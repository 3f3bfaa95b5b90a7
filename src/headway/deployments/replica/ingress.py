"""`@serve.ingress`: a FastAPI app whose routes are a deployment's methods."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, NamedTuple

from headway.deployments.graph.pickling import globals_holding

INGRESS = "_headway_ingress"
"""The attribute in which a class keeps its app."""
_BUILD_APP = "__serve_build_asgi_app__"


class _Ingress(NamedTuple):
    app: Any
    variables: list[tuple[str, str]]
    """The modules' variables that are the app. A replica that gets a copy of the app sets them to
    it, since those modules' routes and lifespan may use `app.state`."""


def ingress(app: Any = None) -> Callable[..., Any]:
    """Serves an ASGI app, or the one that a function builds in each replica. With neither, the
    class's method `__serve_build_asgi_app__` builds it, after the constructor.

    It goes under `@serve.deployment`. An app whose routes need no class is deployed with
    `serve.deployment(serve.ingress(app)())`.
    """
    if inspect.isclass(app) or not (app is None or callable(app)):
        raise TypeError(f"ingress takes the app: @serve.ingress(api); got {app!r:.60}")

    def mark(cls: Any = ASGIIngressDeployment) -> Any:
        if not inspect.isclass(cls):
            raise TypeError("@serve.ingress goes on a class, below @serve.deployment")
        if app is None and not hasattr(cls, _BUILD_APP):
            raise ValueError(f"give ingress an app, or give {cls.__name__} a method {_BUILD_APP}")
        is_importable = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls
        if is_importable or INGRESS in vars(cls):
            # A replica would import the class without this app, or it already serves another.
            names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
            cls = type(cls.__name__, (cls,), names | {"__doc__": cls.__doc__})
        setattr(cls, INGRESS, _Ingress(app, globals_holding(app) if any(_routers(app)) else []))
        return cls

    return mark


class ASGIIngressDeployment:
    """The class of an ingress that has none of its own. What is bound to it is only deployed."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


async def app_of(instance: Any) -> Any:
    """The ASGI app of a replica's instance, with the routes that are methods bound to it."""
    app, variables = getattr(instance, INGRESS)
    for module, name in variables:
        if module in sys.modules:
            setattr(sys.modules[module], name, app)
    if app is None:
        app = getattr(instance, _BUILD_APP)()
    elif inspect.isroutine(app) and not _needs_arguments(app):
        app = app()
    if inspect.iscoroutine(app):
        app = await app
    if not callable(app):
        raise TypeError(f"the ingress's builder must return an ASGI app; got {app!r:.60}")
    for router in list(_routers(app)):
        router.routes[:] = _bound_routes(router.routes, instance)
        if mark_changed := getattr(router, "_mark_routes_changed", None):
            mark_changed()  # FastAPI caches the routes of an included router
    return app


def _needs_arguments(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.default is each.empty for each in parameters)


def _bound_routes(routes: list[Any], instance: object) -> Iterator[Any]:
    """Rebuilds each route that is a method, since FastAPI took `self` for a query parameter.

    The methods of other classes that share the app are left out.
    """
    bases = type(instance).__mro__
    members = [each for base in bases for each in vars(base).values() if inspect.isfunction(each)]
    own = [route for route in routes if any(_endpoint(route) is each for each in members)]
    names = {(base.__module__, base.__name__) for base in bases}  # pickling loses `__qualname__`
    for route in routes:
        if any(route is each for each in own):
            yield _bind(route, instance)
        elif (owner := _class_of(_endpoint(route))) is None:
            yield route
        elif owner in names and _address(route) not in map(_address, own):
            yield _bind(route, instance)  # a decorator, or a later method of its name, hides it


def _endpoint(route: Any) -> Any:
    return getattr(route, "endpoint", None)


def _address(route: Any) -> tuple[str, object]:
    return route.path, getattr(route, "methods", None)


def _class_of(endpoint: Any) -> tuple[str, str] | None:
    """The module and name of the class whose body defines a method. None for all else."""
    names = list(inspect.signature(endpoint).parameters) if inspect.isfunction(endpoint) else []
    if names[:1] == ["self"]:
        owner = endpoint.__qualname__.rpartition(".")[0]
        if owner and not owner.endswith("<locals>"):
            return endpoint.__module__, owner.rpartition(".")[2]
    return None


def _bind(route: Any, instance: object) -> Any:
    # A subclass of the route may take `**kwargs`, so its bases' parameters count too.
    names: set[str] = set()
    for base in type(route).__mro__:
        parameters = inspect.signature(base).parameters
        names |= parameters.keys() - {"path", "endpoint"}
        if all(each.kind != each.VAR_KEYWORD for each in parameters.values()):
            break
    settings = {name: getattr(route, name) for name in names if hasattr(route, name)}
    return type(route)(route.path, MethodType(route.endpoint, instance), **settings)


def _routers(app: Any) -> Iterator[Any]:
    """Finds the routers inside apps, middleware, mounts and other routers."""
    for name in ("router", "original_router"):
        app = getattr(app, name, app)
    if isinstance(getattr(app, "__dict__", {}).get("routes"), list):
        yield app
        for route in app.routes:
            yield from _routers(route)
    elif inner := getattr(app, "__dict__", {}).get("app"):
        yield from _routers(inner)
