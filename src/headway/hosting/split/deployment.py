"""The stages of a split model as deployments. Deploying them imports no engine."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from headway.deployments import apps
from headway.deployments.directory import current_directory
from headway.deployments.nodes import Application, Deployment
from headway.deployments.options import DeploymentOptions
from headway.deployments.pickling import fingerprint
from headway.machine import available_memory
from headway.runtime.cluster import cluster_status
from headway.runtime.functions import RemoteFunction
from headway.runtime.session import current_backend, is_initialized
from headway.scheduling.split import StagePlan

_UNLIMITED = 10**6


class ModelStage:
    """`StageHost` describes the methods."""

    def __init__(self, source: str | Path, layers: range, options: Mapping[str, Any]) -> None:
        from headway.hosting.split.host import StageHost

        self._host = StageHost(source, layers, options)

    async def attach(self, *arguments: Any) -> AsyncIterator[object]:
        reports = self._host.attach(*arguments)
        try:
            async for report in reports:
                yield report
        finally:
            await reports.aclose()

    async def link(self, *arguments: Any) -> None:
        self._host.link(*arguments)

    async def take(self, *arguments: Any) -> None:
        self._host.take(*arguments)


def bind_stages(
    source: str | Path,
    count: int,
    engine: Mapping[str, Any],
    model: DeploymentOptions,
    identity: object,
    app: str,
) -> list[Application]:
    """An encoder has none. A running model keeps its split, whose memory would now look taken.

    A stage serves one scheduler, so it must be replaced with it: `identity` is the rest of what
    tells one version of the scheduler from another.
    """
    request = fingerprint((source, count, sorted(engine.items()), _placement(model), identity))
    plans = _running(app, request) or _plan(request, source, count, engine, model)
    stages = []
    for index, plan in enumerate(plans):
        options = DeploymentOptions(
            name=f"{model.name}/stage-{index}",
            num_replicas=model.num_replicas,
            max_replicas_per_node=model.max_replicas_per_node,
            ray_actor_options=model.ray_actor_options,
            graceful_shutdown_timeout_s=0,  # the scheduler has drained by then
            max_ongoing_requests=_UNLIMITED,
            stage=plan,
        )
        own = {**engine, "device": plan.device, "kv_cache_memory": plan.kv_cache_memory}
        stages.append(Application(Deployment(ModelStage, options), (source, plan.layers, own), {}))
    return stages


def scheduler_options(model: DeploymentOptions) -> DeploymentOptions:
    return replace(model, ray_actor_options={}, max_replicas_per_node=None)


def _placement(model: DeploymentOptions) -> tuple[object, ...]:
    resources = sorted(model.ray_actor_options.items())
    return model.name, model.num_replicas, model.max_replicas_per_node, resources


def _running(app: str, request: str) -> list[StagePlan]:
    targets = current_directory().fetch().targets if is_initialized() else {}
    plans = {
        target.stage
        for key, target in targets.items()
        if key.app == app and target.in_service and target.stage and target.stage.request == request
    }
    return sorted(plans, key=lambda plan: plan.layers.start)


def _plan(
    request: str,
    source: str | Path,
    count: int,
    engine: Mapping[str, Any],
    model: DeploymentOptions,
) -> list[StagePlan]:
    arguments = request, source, count, model.num_replicas, engine, _free_memory(model)
    if not is_initialized():
        return _plan_here(*arguments)
    # The model's files may exist only on the cluster.
    planner = RemoteFunction(_plan_here, {"num_cpus": 0, "max_calls": 1})
    plans: list[StagePlan] = apps.result(planner.remote(*arguments))
    return plans


def _plan_here(*arguments: Any) -> list[StagePlan]:
    from headway.hosting.split.planning import plan_stages

    return plan_stages(*arguments)


def _free_memory(model: DeploymentOptions) -> dict[str, int]:
    """Of each node that has the resources for a stage."""
    if not (is_initialized() and current_backend().is_cluster):
        return {"this machine": available_memory()}
    needs, free = model.actor_options().demand.amounts(), {}
    for node in cluster_status()["nodes"]:
        left = {name: total - used for name, (used, total) in node["usage"].items()}
        if all(left.get(name, 0) >= amount for name, amount in needs.items()):
            free[node["id"]] = int(left.get("memory", 0))
    return free
