"""The types of handles and their replies, for annotations."""

from headway.deployments.handle import DeploymentHandle
from headway.deployments.responses import DeploymentResponse, DeploymentResponseGenerator

__all__ = ["DeploymentHandle", "DeploymentResponse", "DeploymentResponseGenerator"]
