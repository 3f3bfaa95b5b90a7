"""Deployments and graphs, in Ray Serve's words."""

from headway.deployments.control.apps import get_app_handle, get_deployment_handle, status
from headway.deployments.graph.nodes import Application, Deployment, deployment
from headway.deployments.http_options import HTTPOptions
from headway.deployments.replica.context import get_replica_context
from headway.deployments.replica.ingress import ingress
from headway.hosting.model import model
from headway.runtime.api.batching import batch
from headway.runtime.api.graphs import InputNode
from headway.serve import config, context, exceptions, handle, metrics, schema
from headway.serve._multiplexing import get_multiplexed_model_id, multiplexed
from headway.serve._running import RunTarget, delete, run, run_many, shutdown, shutdown_async, start

__all__ = [
    "Application",
    "Deployment",
    "HTTPOptions",
    "InputNode",
    "RunTarget",
    "batch",
    "config",
    "context",
    "delete",
    "deployment",
    "exceptions",
    "get_app_handle",
    "get_deployment_handle",
    "get_multiplexed_model_id",
    "get_replica_context",
    "handle",
    "ingress",
    "metrics",
    "model",
    "multiplexed",
    "run",
    "run_many",
    "schema",
    "shutdown",
    "shutdown_async",
    "start",
    "status",
]
