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
    advice = "; open a port with serve.run(app, port=8000)" if name == "start" else ""
    raise AttributeError(f"headway.serve has no {name}{advice}")
