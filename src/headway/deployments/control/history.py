"""What last happened to each app and deployment, from which the controller tells their status."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from headway.deployments.control.status import (
    ApplicationStatus,
    ApplicationStatusOverview,
    DeploymentStatus,
    DeploymentStatusOverview,
    DeploymentStatusTrigger,
)

FAILURES_KEPT = 20

DeploymentVersions = Sequence[tuple[str, DeploymentStatusOverview]]
"""Each version of an app's deployments, by name and oldest first."""


class Change(NamedTuple):
    """A reason for a deployment's replicas to differ from those that it wants."""

    status: DeploymentStatus
    began: DeploymentStatusTrigger
    ended: DeploymentStatusTrigger = DeploymentStatusTrigger.UNSPECIFIED
    message: str = ""

    def overview(self, states: dict[str, int], *, is_over: bool) -> DeploymentStatusOverview:
        if is_over:
            return DeploymentStatusOverview(DeploymentStatus.HEALTHY, self.ended, states, "")
        return DeploymentStatusOverview(self.status, self.began, states, self.message)


_Status, _Trigger = DeploymentStatus, DeploymentStatusTrigger
UPDATE = Change(_Status.UPDATING, _Trigger.CONFIG_UPDATE_STARTED, _Trigger.CONFIG_UPDATE_COMPLETED)
UPSCALE = Change(_Status.UPSCALING, _Trigger.AUTOSCALING, _Trigger.UPSCALE_COMPLETED)
DOWNSCALE = Change(_Status.DOWNSCALING, _Trigger.AUTOSCALING, _Trigger.DOWNSCALE_COMPLETED)
DELETION = Change(_Status.UPDATING, _Trigger.DELETING)
FAILED_START = Change(_Status.UNHEALTHY, _Trigger.REPLICA_STARTUP_FAILED)
FAILED_CHECK = Change(_Status.UNHEALTHY, _Trigger.HEALTH_CHECK_FAILED)


@dataclass
class _Deploy:
    time: float
    status: ApplicationStatus = ApplicationStatus.DEPLOYING
    error: str = ""
    not_started: Sequence[str] = ()


class DeployHistory:
    def __init__(self) -> None:
        self._latest: dict[str, _Deploy] = {}

    @property
    def apps(self) -> list[str]:
        return list(self._latest)

    def begin(self, app: str) -> None:
        self._latest[app] = _Deploy(time.time())

    def succeed(self, app: str) -> None:
        self._latest[app].status = ApplicationStatus.RUNNING

    def fail(self, app: str, error: str, not_started: Sequence[str], running: set[str]) -> None:
        """Of the apps that are not `running` in an older version, only the latest are kept."""
        began = self._latest[app].time
        self._latest[app] = _Deploy(began, ApplicationStatus.DEPLOY_FAILED, error, not_started)
        absent = [name for name, each in self._latest.items() if each.error and name not in running]
        for name in absent[:-FAILURES_KEPT]:
            del self._latest[name]

    def begin_deleting(self, app: str) -> None:
        if deploy := self._latest.get(app):
            self._latest[app] = _Deploy(deploy.time, ApplicationStatus.DELETING)

    def forget(self, app: str) -> None:
        self._latest.pop(app, None)

    def recover(self, running: set[str]) -> None:
        """After a restart, which has ended every change that was under way."""
        self._latest = {n: each for n, each in self._latest.items() if n in running or each.error}
        for name, deploy in self._latest.items():
            if not deploy.error:
                self.succeed(name)

    def overview(self, app: str, versions: DeploymentVersions) -> ApplicationStatusOverview:
        deploy, deployments = self._latest[app], _merge(versions)
        for name in deploy.not_started:
            deployments[name] = DeploymentStatusOverview(
                DeploymentStatus.DEPLOY_FAILED,
                DeploymentStatusTrigger.REPLICA_STARTUP_FAILED,
                deployments[name].replica_states if name in deployments else {},
                deploy.error,
            )
        status, message = deploy.status, deploy.error
        unwell = [n for n, each in deployments.items() if each.status == DeploymentStatus.UNHEALTHY]
        if unwell and status == ApplicationStatus.RUNNING:
            status = ApplicationStatus.UNHEALTHY
            message = "\n".join(f"{name}: {deployments[name].message}" for name in unwell)
        return ApplicationStatusOverview(status, message, deploy.time, deployments)


def _merge(versions: DeploymentVersions) -> dict[str, DeploymentStatusOverview]:
    """A deployment has its newest version's status, and the replicas of all."""
    merged: dict[str, DeploymentStatusOverview] = {}
    for name, version in versions:
        older = Counter(merged[name].replica_states if name in merged else {})
        states = older + Counter(version.replica_states)
        merged[name] = replace(version, replica_states=dict(states))
    return merged
