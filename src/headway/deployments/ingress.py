"""`@serve.ingress`: a FastAPI app whose routes are a deployment's methods."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

INGRESS = "_headway_ingress"
"""The attribute in which a class keeps its app."""

C = TypeVar("C", bound=type)


def ingress(app: Any) -> Callable[[C], C]:
    """Serves an ASGI app from the class's replicas. It goes under `@serve.deployment`."""
    if inspect.isclass(app) or not callable(app):
        raise TypeError(f"ingress takes the app: @serve.ingress(api); got {app!r:.60}")

    def mark(cls: C) -> C:
        if not inspect.isclass(cls):
            raise TypeError("@serve.ingress goes on a class, below @serve.deployment")
        setattr(cls, INGRESS, [app])  # in a list, or a function would become a method
        return cls

    return mark


def bind_routes(router: Any, instance: object) -> None:
    """FastAPI took `self` for a query parameter, so each such route is made again without it."""
    own = [member for base in type(instance).__mro__ for member in vars(base).values()]
    routes = getattr(router, "routes", [])
    for index, route in enumerate(routes):
        if included := getattr(route, "original_router", None):
            bind_routes(included, instance)
        elif any(getattr(route, "endpoint", None) is member for member in own if callable(member)):
            names = inspect.signature(type(route)).parameters.keys() - {"path", "endpoint"}
            settings = {name: getattr(route, name) for name in names if hasattr(route, name)}
            routes[index] = type(route)(
                route.path, MethodType(route.endpoint, instance), **settings
            )
