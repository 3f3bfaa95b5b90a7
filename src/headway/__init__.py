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
from headway.runtime.api.remote import method
from headway.runtime.refs import ObjectRef, ObjectRefGenerator
from headway.runtime.session import is_initialized, shutdown
from headway.urgency import Urgency, current_urgency, urgency

__all__ = [
    "ObjectRef",
    "ObjectRefGenerator",
    "Urgency",
    "available_resources",
    "batch",
    "cancel",
    "cluster_resources",
    "cluster_status",
    "current_urgency",
    "exceptions",
    "get",
    "get_actor",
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


def __getattr__(name: str) -> object:
    if name in ("actor", "dag", "job_config", "testing"):  # few programs need what they import
        return import_module(f"headway.{name}")
    raise AttributeError(f"module 'headway' has no attribute {name!r}")
