"""Headway serves models and runs tasks so that urgent requests never wait behind bulk work."""

from headway import exceptions, util
from headway.runtime.actors import method
from headway.runtime.api import (
    available_resources,
    cancel,
    cluster_resources,
    get,
    get_actor,
    kill,
    put,
    remote,
    wait,
)
from headway.runtime.batching import batch
from headway.runtime.refs import ObjectRef, ObjectRefGenerator
from headway.runtime.session import init, is_initialized, shutdown
from headway.urgency import Urgency, current_urgency, urgency

__all__ = [
    "ObjectRef",
    "ObjectRefGenerator",
    "Urgency",
    "available_resources",
    "batch",
    "cancel",
    "cluster_resources",
    "current_urgency",
    "exceptions",
    "get",
    "get_actor",
    "init",
    "is_initialized",
    "kill",
    "method",
    "put",
    "remote",
    "shutdown",
    "urgency",
    "util",
    "wait",
]
__version__ = "0.1.0"
