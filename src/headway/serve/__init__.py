"""Deployments and graphs, in Ray Serve's words."""

from headway.deployments.control.apps import get_app_handle, get_deployment_handle, status
from headway.deployments.graph.nodes import Application, Deployment, InputNode, deployment
from headway.deployments.replica.context import get_replica_context
from headway.deployments.replica.ingress import ingress
from headway.hosting.model import model
from headway.runtime.api.batching import batch
from headway.serve._running import delete, run, shutdown

__all__ = [
    "Application",
    "Deployment",
    "InputNode",
    "batch",
    "delete",
    "deployment",
    "get_app_handle",
    "get_deployment_handle",
    "get_replica_context",
    "ingress",
    "model",
    "run",
    "shutdown",
    "status",
]


def __getattr__(name: str) -> object:
    import pkgutil
    from importlib import import_module

    modules = [each.name for each in pkgutil.iter_modules(__path__)]
    if name in modules:
        return import_module(f"{__name__}.{name}")
    for module in modules:
        if module.startswith("_") and hasattr(found := import_module(f"{__name__}.{module}"), name):
            return getattr(found, name)
    raise AttributeError(f"headway.serve has no {name}")
