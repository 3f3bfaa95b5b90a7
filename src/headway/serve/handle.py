"""The types of handles and their replies, for annotations."""

from headway.deployments.routing.broadcast import DeploymentBroadcastResponse
from headway.deployments.routing.handle import (
    DeploymentHandle,
    DeploymentResponse,
    DeploymentResponseGenerator,
)

__all__ = [
    "DeploymentBroadcastResponse",
    "DeploymentHandle",
    "DeploymentResponse",
    "DeploymentResponseGenerator",
]
