"""Headway serves models and runs tasks so that urgent requests never wait behind bulk work."""

from importlib import import_module

from headway import exceptions, util
from headway.runtime.api import (
    available_resources,
    cancel,
    cluster_resources,
    cluster_status,
    get,
    get_actor,
    init,
    kill,
    nodes,
    put,
    remote,
    request_resources,
    system_config,
    wait,
)
from headway.runtime.api.batching import batch
from headway.runtime.api.configs import LoggingConfig
from headway.runtime.api.remote import method
from headway.runtime.ids import ActorID, JobID, NodeID, PlacementGroupID, TaskID, WorkerID
from headway.runtime.refs import DynamicObjectRefGenerator, ObjectRef, ObjectRefGenerator
from headway.runtime.session import is_initialized, shutdown
from headway.runtime_context import get_gpu_ids, get_runtime_context
from headway.urgency import Urgency, current_urgency, urgency

__all__ = [
    "ActorID",
    "DynamicObjectRefGenerator",
    "JobID",
    "LoggingConfig",
    "NodeID",
    "ObjectRef",
    "ObjectRefGenerator",
    "PlacementGroupID",
    "TaskID",
    "Urgency",
    "WorkerID",
    "available_resources",
    "batch",
    "cancel",
    "cluster_resources",
    "cluster_status",
    "current_urgency",
    "exceptions",
    "get",
    "get_actor",
    "get_gpu_ids",
    "get_runtime_context",
    "init",
    "is_initialized",
    "kill",
    "method",
    "nodes",
    "put",
    "remote",
    "request_resources",
    "shutdown",
    "system_config",
    "urgency",
    "util",
    "wait",
]
__version__ = "0.1.0"

_LAZY_MODULES = {
    "actor",
    "cluster_utils",
    "dag",
    "job_config",
    "runtime_context",
    "runtime_env",
    "testing",
}
"""Few programs need what these import."""


def __getattr__(name: str) -> object:
    if name in _LAZY_MODULES:
        return import_module(f"headway.{name}")
    raise AttributeError(f"module 'headway' has no attribute {name!r}")
