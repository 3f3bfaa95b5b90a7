"""Errors with a second base, so that a program that catches Ray Serve's class catches them too."""

from headway.exceptions import DeploymentFailedError, HeadwayError, InvalidRequest


class InvalidApp(InvalidRequest, DeploymentFailedError):
    """An app was refused as it was built. Ray Serve finds the fault only when a replica starts."""


class UnknownDeployment(InvalidRequest, KeyError):
    """No running deployment has the name."""

    def __str__(self) -> str:
        return str(self.args[0])  # a `KeyError` would quote it


class NotInReplica(HeadwayError, RuntimeError):
    """Something that needs a replica was called outside one."""


class NotAClass(TypeError, RuntimeError):
    """A deployment was used as the class that it wraps."""
