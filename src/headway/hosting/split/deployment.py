"""The stages of a split model as deployments. Deploying them imports no engine."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from headway.deployments.graph.nodes import Application, Deployment
from headway.deployments.graph.pickling import fingerprint
from headway.deployments.options import DeploymentOptions
from headway.deployments.routing.table_cache import current_table_cache
from headway.device.machine import available_memory
from headway.hosting.fingerprints import (
    FileFingerprint,
    call_as_replica,
    fingerprint_files,
    unchanged,
)
from headway.runtime.api.cluster import cluster_status
from headway.runtime.session import current_backend, is_initialized
from headway.scheduling.tokens.split import AMPLE, StagePlan

_UNLIMITED = 10**6


class ModelStage:
    """`StageHost` describes the methods."""

    def __init__(
        self,
        source: str | Path,
        stamp: FileFingerprint | None,
        layers: range,
        options: Mapping[str, Any],
    ) -> None:
        from headway.hosting.split.host import StageHost

        with unchanged(source, since=stamp):
            self._host = StageHost(source, layers, options)

    async def attach(self, *arguments: Any) -> None:
        await self._host.attach(*arguments)

    async def feed(self, *arguments: Any) -> None:
        await self._host.feed(*arguments)

    async def link(self, *arguments: Any) -> None:
        await self._host.link(*arguments)


def bind_stages(
    source: str | Path,
    count: int,
    engine: Mapping[str, Any],
    model: DeploymentOptions,
    identity: object,
    app: str,
    earlier: Sequence[StagePlan],
) -> list[Application]:
    """An encoder has none. A running model keeps its split, whose memory would now look taken.

    A stage serves one scheduler, so it must be replaced with it: `identity` is the rest of what
    tells one version of the scheduler from another.
    """
    stamp = fingerprint_files(source, model, sample=True)
    words = source, stamp, count, sorted(engine.items()), _placement(model), identity, len(earlier)
    request = fingerprint((app, *words))
    targets = current_table_cache().fetch().targets if is_initialized() else {}
    serves = {target.stage: target.in_service for target in targets.values() if target.stage}
    plans = [plan for plan in serves if serves[plan] and plan.request == request]
    if len(plans) != count:
        free = _free_memory(model, dict.fromkeys(earlier, False) | serves)
        needs_gpu = bool(model.actor_options().num_gpus)
        asked = request, source, count, model.num_replicas, engine, free, needs_gpu
        node = stamp.node if stamp else None  # which is known to have the files
        plans = call_as_replica(model, node, _plan, *asked) if is_initialized() else _plan(*asked)
    plans.sort(key=lambda plan: plan.layers.start)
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
        arguments = source, stamp, plan.layers, own
        stages.append(Application(Deployment(ModelStage, options), arguments, {}))
    return stages


def scheduler_options(model: DeploymentOptions) -> DeploymentOptions:
    """Resources and limits by node are the stages'."""
    environment = {"runtime_env": model.ray_actor_options.get("runtime_env")}
    return replace(model, ray_actor_options=environment, max_replicas_per_node=None)


def _placement(model: DeploymentOptions) -> tuple[object, ...]:
    resources = sorted(model.ray_actor_options.items())
    return model.name, model.num_replicas, model.max_replicas_per_node, resources


def _plan(*arguments: Any) -> list[StagePlan]:
    from headway.hosting.split.planning import plan_stages

    return plan_stages(*arguments)


def _free_memory(model: DeploymentOptions, others: Mapping[StagePlan, bool]) -> dict[str, int]:
    """Of each node with the resources for a stage. `others` tells which plans have been met."""
    if not is_initialized():  # it is only being drawn
        return {"any node": AMPLE}
    if not current_backend().is_cluster:
        promised = sum(plan.memory * len(plan.nodes) for plan, met in others.items() if not met)
        return {"this machine": max(0, available_memory() - promised)}
    needs, free = model.actor_options().demand.amounts(), {}
    for node in cluster_status()["nodes"]:
        left = {name: total - used for name, (used, total) in node["usage"].items()}
        if all(left.get(name, 0) >= amount for name, amount in needs.items()):
            used, total = node["usage"].get("memory", (0, 0))
            promised = sum(plan.memory * plan.nodes.count(node["id"]) for plan in others)
            free[node["id"]] = max(0, int(total - max(used, promised)))
    return free
