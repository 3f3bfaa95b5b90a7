"""`@serve.ingress`: a FastAPI app whose routes are a deployment's methods."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import MethodType
from typing import Any, TypeVar

INGRESS = "_headway_ingress"
"""The attribute in which a class keeps its app."""

C = TypeVar("C", bound=type)


def ingress(app: Any) -> Callable[[C], C]:
    """Serves an ASGI app, or the one that a function builds in each replica.

    It goes under `@serve.deployment`.
    """
    if inspect.isclass(app) or not callable(app):
        raise TypeError(f"ingress takes the app: @serve.ingress(api); got {app!r:.60}")

    def mark(cls: C) -> C:
        if not inspect.isclass(cls):
            raise TypeError("@serve.ingress goes on a class, below @serve.deployment")
        routes = [
            route for router in _routers(getattr(app, "router", None)) for route in router.routes
        ]
        for endpoint in filter(inspect.isfunction, (getattr(r, "endpoint", None) for r in routes)):
            # Evaluated now, since pickling drops the globals that only a string annotation names.
            with suppress(NameError):
                endpoint.__annotations__ = inspect.get_annotations(endpoint, eval_str=True)
        setattr(cls, INGRESS, [app])  # in a list, or a function would become a method
        return cls

    return mark


def bind_routes(router: Any, instance: object) -> None:
    """Rebuilds each route that is a method, since FastAPI took `self` for a query parameter."""
    members = [member for base in type(instance).__mro__ for member in vars(base).values()]
    own = list(filter(inspect.isfunction, members))  # not static methods
    for routes in (each.routes for each in _routers(router)):
        for index, route in enumerate(routes):
            if any(getattr(route, "endpoint", instance) is member for member in own):
                names = inspect.signature(type(route)).parameters.keys() - {"path", "endpoint"}
                settings = {name: getattr(route, name) for name in names if hasattr(route, name)}
                method = MethodType(route.endpoint, instance)
                routes[index] = type(route)(route.path, method, **settings)


def _routers(router: Any) -> Iterator[Any]:
    if router:
        yield router
        for route in router.routes:
            yield from _routers(getattr(route, "original_router", None))
