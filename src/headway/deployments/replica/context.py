"""Which replica this process is."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from headway.deployments.errors import NotInReplica
from headway.deployments.logging_config import EncodingType, LoggingConfig
from headway.deployments.specs import DeploymentSpec
from headway.device.timeline import tag_of
from headway.telemetry import logs

RAYS_LOGGER = "ray.serve"
"""The logger that Ray Serve tells deployments to use."""


class DeploymentID(NamedTuple):
    name: str
    app_name: str


class ReplicaID(str):
    """Reads as `NAME#SERIAL`."""

    unique_id: str
    deployment_id: DeploymentID

    @classmethod
    def _of(cls, deployment: DeploymentID, serial: int) -> Self:
        id = cls(f"{deployment.name}#{serial}")
        id.unique_id, id.deployment_id = str(serial), deployment
        return id


class ReplicaRank(NamedTuple):
    rank: int
    """The lowest number, from 0, that no other replica of this version had when it started."""


@dataclass
class ReplicaContext:
    app_name: str
    deployment: str
    replica_id: ReplicaID
    replica_tag: str
    code_version: str
    rank: ReplicaRank
    world_size: int = 1
    """`num_replicas`, or `max_replicas` if the deployment is autoscaled."""

    @property
    def servable_object(self) -> Any:
        """The deployment's instance or function. None until its constructor has returned."""
        return ThisProcess.instance


class ThisProcess:
    """Process-wide state, which `Replica.start` sets."""

    replica: ClassVar[ReplicaContext | None] = None
    instance: ClassVar[Any] = None
    serial: ClassVar[int] = 0
    """This replica's serial number. A later replica has a greater one, in any deployment."""
    is_importing: ClassVar[bool] = False
    """True while the deployment's code is being unpickled."""
    _logging_config: ClassVar[LoggingConfig | None] = None

    @classmethod
    def become(cls, spec: DeploymentSpec, serial: int, rank: int) -> None:
        """Comes before any of the deployment's code, which may log as it is imported."""
        app, name = spec.key.app, spec.key.deployment
        id = ReplicaID._of(DeploymentID(name, app), serial)
        cls.replica = ReplicaContext(app, name, id, id.unique_id, spec.version, ReplicaRank(rank))
        cls.serial = serial
        _set_up_logging(cls.replica, None)
        cls.configure(spec)

    @classmethod
    def configure(cls, spec: DeploymentSpec) -> None:
        """Leaves the loggers alone unless their config has changed, since code may adjust them."""
        here, options = get_replica_context(), spec.options
        scaling = options.autoscaling_config
        here.world_size = scaling.max_replicas if scaling else options.num_replicas
        if options.logging_config != cls._logging_config:
            _set_up_logging(here, options.logging_config)
            cls._logging_config = options.logging_config


def get_replica_context() -> ReplicaContext:
    if ThisProcess.replica is None:
        raise NotInReplica("get_replica_context works only inside a deployment")
    return ThisProcess.replica


def timeline_tag() -> int:
    """The tag of this replica's turns in a device's timeline, or 0 outside a replica."""
    here = ThisProcess.replica
    return tag_of(here.app_name, here.deployment) if here else 0


def _set_up_logging(here: ReplicaContext, config: LoggingConfig | None) -> None:
    """Without a config, the level is the server's, or `INFO` under any other program."""
    follows_server = config is None and logs.current_format()
    config = config or LoggingConfig()
    file = None
    if config.logs_dir is not None:
        name = re.sub(r"[^\w.-]", "_", f"{here.app_name}_{here.deployment}")[:200]
        file = Path(config.logs_dir, f"replica_{name}_{here.replica_tag}.log")
    logs.dedicate(
        RAYS_LOGGER,
        "json" if config.encoding == EncodingType.JSON else logs.current_format() or "text",
        logging.root.level if follows_server else config.log_level,
        {"application": here.app_name, "deployment": here.deployment, "replica": here.replica_tag},
        config.additional_log_standard_attrs,
        file,
    )
