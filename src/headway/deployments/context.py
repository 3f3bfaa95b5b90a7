"""Which replica this process is."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class ReplicaContext:
    app_name: str
    deployment: str
    replica_id: str


class ThisProcess:
    replica: ClassVar[ReplicaContext | None] = None
    serial: ClassVar[int] = 0
    """The replica's. A later replica's is greater, whatever its deployment."""
    is_importing: ClassVar[bool] = False


def get_replica_context() -> ReplicaContext:
    if ThisProcess.replica is None:
        raise RuntimeError("get_replica_context works only inside a deployment")
    return ThisProcess.replica
