"""Which replica this process is."""

from dataclasses import dataclass
from typing import ClassVar

from headway.device.timeline import tag_of


@dataclass(frozen=True)
class ReplicaContext:
    app_name: str
    deployment: str
    replica_id: str


class ThisProcess:
    """Process-wide state, which `Replica.start` sets."""

    replica: ClassVar[ReplicaContext | None] = None
    serial: ClassVar[int] = 0
    """This replica's serial number. A later replica has a greater one, in any deployment."""
    is_importing: ClassVar[bool] = False
    """True while the deployment's code is being unpickled."""


def get_replica_context() -> ReplicaContext:
    if ThisProcess.replica is None:
        raise RuntimeError("get_replica_context works only inside a deployment")
    return ThisProcess.replica


def timeline_tag() -> int:
    """The tag of this replica's turns in a device's timeline, or 0 outside a replica."""
    here = ThisProcess.replica
    return tag_of(here.app_name, here.deployment) if here else 0
