"""Ray Serve's names for errors in `headway.exceptions`."""

from headway.exceptions import (
    DeploymentUnavailableError,
    HeadwayError,
    Overloaded,
    TaskCancelledError,
)

BackPressureError = Overloaded
RayServeException = HeadwayError
RequestCancelledError = TaskCancelledError

__all__ = [
    "BackPressureError",
    "DeploymentUnavailableError",
    "RayServeException",
    "RequestCancelledError",
]
