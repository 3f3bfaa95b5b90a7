"""The stages of a split model as deployments. Deploying them imports no engine."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from headway.deployments.graph.build import AppBuilder
from headway.deployments.graph.nodes import Application, Deployment
from headway.deployments.graph.pickling import fingerprint
from headway.deployments.options import DeploymentOptions
from headway.deployments.routing.table_cache import current_table_cache
from headway.deployments.specs import DeploymentKey, DeploymentTraits
from headway.device.machine import available_memory
from headway.hosting.fingerprints import FileFingerprint, call_as_replica, require_unchanged
from headway.runtime.api import cluster_status
from headway.runtime.session import current_backend, is_initialized
from headway.scheduling.tokens.split import UNLIMITED, StagePlan

_UNLIMITED = 10**6


class ModelStage:
    """The deployment of one pipeline stage."""

    def __init__(
        self,
        source: str | Path,
        files: FileFingerprint | None,
        plan: StagePlan,
        options: Mapping[str, Any],
    ) -> None:
        from headway.hosting.split.host import StageHost

        with require_unchanged(source, since=files):
            host = StageHost(source, plan, options)
        self.attach, self.feed, self.link = host.attach, host.feed, host.link


def add_stages(
    builder: AppBuilder,
    source: str | Path,
    files: FileFingerprint | None,
    count: int,
    engine: Mapping[str, Any],
    model: DeploymentOptions,
    identity: object,
) -> list[DeploymentKey]:
    """Plans a model's stages and adds them to the app that is being built. An encoder gets none.

    A running model keeps its plan, since a new plan would see the model's own memory as taken.
    A stage serves one scheduler and must be replaced with it, so `identity` holds whatever else
    distinguishes one version of the scheduler from another.
    """
    earlier = [spec.traits.plan for spec in builder.specs.values() if spec.traits.plan]
    asked = source, files, count, sorted(engine.items()), _placement(model), identity, len(earlier)
    request = fingerprint((builder.app, *asked))
    targets = current_table_cache().fetch().targets.values() if is_initialized() else ()
    in_service = {each.traits.plan: each.in_service for each in targets if each.traits.plan}
    plans = [plan for plan in in_service if in_service[plan] and plan.request == request]
    if len(plans) != count:
        free = _free_memory(model, dict.fromkeys(earlier, False) | in_service)
        needs_gpu = bool(model.actor_options().num_gpus)
        args = request, source, count, model.num_replicas, engine, free, needs_gpu
        node = files.node if files else None  # which is known to have the files
        plans = call_as_replica(model, node, _plan, *args) if is_initialized() else _plan(*args)
    keys = []
    for index, plan in enumerate(sorted(plans, key=lambda plan: plan.layers.start)):
        options = DeploymentOptions(
            name=f"{model.name}/stage-{index}",
            num_replicas=model.num_replicas,
            max_replicas_per_node=model.max_replicas_per_node,
            ray_actor_options=model.ray_actor_options,
            graceful_shutdown_timeout_s=0,  # the scheduler has drained by then
            max_ongoing_requests=_UNLIMITED,
        )
        traits = DeploymentTraits(
            is_built_in=True,
            counts_calls=False,  # they are not requests, and the scheduler counts the work
            nodes=plan.nodes,
            memory=plan.memory,
            status={"layers": [plan.layers[0], plan.layers[-1]]},
            plan=plan,
        )
        arguments = source, files, plan, {**engine, "device": plan.device}
        stage = Application(Deployment(ModelStage, options, traits), arguments, {})
        keys.append(builder.add(stage).pinned)
    return keys


def scheduler_options(model: DeploymentOptions) -> DeploymentOptions:
    """The scheduler needs no resources and no limit by node. Those options apply to the stages."""
    environment = {"runtime_env": model.ray_actor_options.get("runtime_env")}
    return replace(model, ray_actor_options=environment, max_replicas_per_node=None)


def _placement(model: DeploymentOptions) -> tuple[object, ...]:
    resources = sorted(model.ray_actor_options.items())
    return model.name, model.num_replicas, model.max_replicas_per_node, resources


def _plan(*arguments: Any) -> list[StagePlan]:
    from headway.hosting.split.planning import plan_stages

    return plan_stages(*arguments)


def _free_memory(model: DeploymentOptions, others: Mapping[StagePlan, bool]) -> dict[str, int]:
    """By node, among those that could hold a stage. `others` says of each plan whether it runs."""
    if not is_initialized():  # the app is only being drawn
        return {"any node": UNLIMITED}
    if not current_backend().is_cluster:
        promised = sum(plan.memory * len(plan.nodes) for plan, runs in others.items() if not runs)
        return {"this machine": max(0, available_memory() - promised)}
    needs, free = model.actor_options().demand.amounts(), {}
    for node in cluster_status()["nodes"]:
        left = {name: total - used for name, (used, total) in node["usage"].items()}
        if all(left.get(name, 0) >= amount for name, amount in needs.items()):
            used, total = node["usage"].get("memory", (0, 0))
            promised = sum(plan.memory * plan.nodes.count(node["id"]) for plan in others)
            free[node["id"]] = max(0, int(total - max(used, promised)))
    return free
