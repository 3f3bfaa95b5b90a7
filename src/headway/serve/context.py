"""The class that `serve.get_replica_context()` returns, for annotations."""

from headway.deployments.replica.context import ReplicaContext

__all__ = ["ReplicaContext"]
