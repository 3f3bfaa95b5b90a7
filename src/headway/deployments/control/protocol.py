"""The calls that the controller takes. Its callers import this, and not the controller itself."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from headway.deployments.control.status import ApplicationStatusOverview
from headway.deployments.logging_config import LoggingConfig
from headway.deployments.specs import AppSpec, DeploymentKey, RoutingTable
from headway.telemetry.stats import MetricLabels, RequestStats, StatsSnapshot


@dataclass
class DeploymentTotals(StatsSnapshot):
    """One deployment's metrics, summed over its replicas and routers."""

    rows: dict[MetricLabels, RequestStats] = field(default_factory=dict)
    """Has every key that `queued` and `running` have."""
    deaths: int = 0
    """Replicas that died or failed their health checks."""
    unresponsive: int = 0
    """Replicas that did not answer in time, so that their part is from an earlier collection."""


class Overview(NamedTuple):
    applications: dict[str, ApplicationStatusOverview]
    http_nodes: set[str]
    """The nodes on which a port or a server answers."""
    ports: set[tuple[str, int]]
    """The hosts and ports that `serve.start` and `serve.run` have opened."""


def server_name(pid: int, node: str) -> str:
    """How an HTTP server names itself in `poll_table`."""
    return f"process {pid} on {node}"


def server_node(name: str) -> str:
    return name.partition(" on ")[2]


class ControllerProtocol(Protocol):
    """Each call that changes an app returns the table that shows the change."""

    async def deploy(self, app: AppSpec) -> RoutingTable:
        """Starts what has changed beside what is running, and switches over once all is ready."""

    async def delete(self, name: str) -> RoutingTable: ...

    async def delete_all(self) -> RoutingTable:
        """Also forgets the ports and the default logging config."""

    async def overview(self) -> Overview: ...

    async def record_port(self, host: str, port: int, node: str) -> None: ...

    async def set_default_logging(self, config: LoggingConfig) -> None:
        """For the deployments of later deploys that have no config of their own, or their app's."""

    async def poll_table(self, known_version: int, server: str | None = None) -> RoutingTable:
        """A long poll for a newer table. An HTTP server names itself, for `wait_for_servers`."""

    async def unregister_server(self, server: str) -> None: ...

    async def wait_for_servers(self) -> None:
        """Returns once each HTTP server that has named itself has the current table."""

    async def record_load(self, key: DeploymentKey, router: str, load: float) -> None:
        """A router's count of unfinished calls, for autoscaling and for draining."""

    async def record_backlog(self, key: DeploymentKey, router: str, stats: StatsSnapshot) -> None:
        """The metrics of the calls that a router holds or has dropped."""

    async def collect_metrics(self) -> dict[DeploymentKey, DeploymentTotals]: ...
