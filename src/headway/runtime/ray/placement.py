"""Where work runs on Ray: its scheduling options, and placement groups."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic

import ray
from ray.util import scheduling_strategies

from headway.runtime.core.client import CoreClient
from headway.runtime.core.results import GROUP_REMOVED
from headway.runtime.ids import PlacementGroupID
from headway.runtime.options import ActorOptions, ResourceOptions
from headway.runtime.placement import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupHandle,
    PlacementGroupManager,
    PlacementGroupSpec,
    group_name_taken,
)
from headway.runtime.ray import internals
from headway.runtime.ray.remote_calls import RefWatcher, error_value
from headway.runtime.refs import ObjectRef
from headway.runtime.rpc.serialization import SerializedError
from headway.scheduling.tasks.resources import UNIT, ResourceDemand, ResourcePool
from headway.scheduling.tasks.scheduler import T, TaskScheduler, TaskState

CHECK_SECONDS = 0.5


def ray_options(options: ResourceOptions) -> dict[str, Any]:
    settings = {
        "num_cpus": options.num_cpus,
        "num_gpus": options.num_gpus,
        "resources": dict(options.resources),
        "enable_task_events": False,
    }
    for name in ("memory", "accelerator_type", "label_selector"):
        if value := getattr(options, name):
            settings[name] = dict(value) if isinstance(value, Mapping) else value
    strategy = options.scheduling_strategy
    if (place := options.demand.place) and (group := options.group):
        settings["scheduling_strategy"] = _InGroup(internals.ray_group(group), place.bundle, False)
    elif isinstance(strategy, NodeAffinitySchedulingStrategy):
        settings["scheduling_strategy"] = _OnNode(str(strategy.node_id), bool(strategy.soft))
    elif strategy == "SPREAD":
        settings["scheduling_strategy"] = "SPREAD"
    return settings


def ray_actor_options(options: ActorOptions) -> dict[str, Any]:
    """`ray_options`, with the internal options that place replicas and system actors."""
    settings = ray_options(options)
    if options.pinned == "here" and not internals.in_client_mode():
        node = ray.get_runtime_context().get_node_id()
        here = scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        settings["scheduling_strategy"] = here
    elif options.pinned:
        settings["resources"] |= internals.ON_HEAD
    elif options.spread:
        name, max_per_node = options.spread
        # Ray spreads only actors that ask for some resource, so even an unbounded set asks.
        share = UNIT // (max_per_node or 1000) / UNIT
        settings["resources"][internals.PER_NODE_RESOURCE + name] = share
        settings["scheduling_strategy"] = "SPREAD"
    if options.near:
        settings["scheduling_strategy"] = internals.prefer_node(options.near)
    if options.cluster_memory > options.memory:
        settings["memory"] = options.cluster_memory
    return settings


class _InGroup(scheduling_strategies.PlacementGroupSchedulingStrategy):
    def __repr__(self) -> str:
        """Equal only for equal strategies, since it is part of `RemoteFunctionCache`'s key."""
        return f"{self.placement_group.id.hex()}[{self.placement_group_bundle_index}]"


class _OnNode(scheduling_strategies.NodeAffinitySchedulingStrategy):
    def __repr__(self) -> str:
        """Like `_InGroup`'s."""
        return repr(vars(self))


@dataclass(eq=False)
class RayPlacementGroups(PlacementGroupManager):
    _client: CoreClient
    _watcher: RefWatcher

    def create(self, spec: PlacementGroupSpec) -> PlacementGroupID:
        if spec.name and self.find(spec.name):
            raise group_name_taken(spec.name)
        lifetime = "detached" if spec.detached else None
        made = ray.util.placement_group(spec.bundles, spec.strategy, spec.name, lifetime)
        return PlacementGroupID(made.id.hex())

    def ready(self, group: PlacementGroupHandle) -> ObjectRef:
        objects = self._client.objects
        packed = objects.pack(group, "the group")
        with self._client.loop:
            ref = objects.new(shared=True)
            _when_ready(self._watcher, group, lambda error: objects.settle(ref, error or packed))
        return ref

    def remove(self, group: PlacementGroupHandle) -> None:
        ray.util.remove_placement_group(internals.ray_group(group))

    def find(self, name: str) -> PlacementGroupHandle | None:
        try:
            found = ray.util.get_placement_group(name)
        except ValueError:
            return None
        return PlacementGroupHandle(PlacementGroupID(found.id.hex()), found.bundle_specs)

    def table(self) -> dict[str, dict[str, Any]]:
        rows = ray.util.placement_group_table().items()
        return {id: row | {"creator": internals.job_of_group(id)} for id, row in rows}


@dataclass(eq=False)
class GroupWindows(Generic[T]):
    """Gives each placement group that has tasks a submission window as wide as its bundles, and
    stops the tasks of a group that is removed."""

    _watcher: RefWatcher
    _scheduler: TaskScheduler[T]
    _stop: Callable[[T, SerializedError], None]
    _tasks: dict[PlacementGroupHandle, set[T]] = field(default_factory=dict)

    def add(self, task: T, group: PlacementGroupHandle) -> None:
        if group not in self._tasks:
            self._tasks[group] = set()
            bundles = [ResourcePool(ResourceDemand.named(each)) for each in group.bundle_specs]
            self._scheduler.bundles[group.id.number] = bundles
            poll_removal(self._watcher, group, partial(self._checked, group))
        self._tasks[group].add(task)

    def _checked(self, group: PlacementGroupHandle, is_removed: bool) -> bool:
        tasks = {task for task in self._tasks[group] if task.state is not TaskState.IDLE}
        self._tasks[group] = tasks
        if not tasks:
            del self._tasks[group], self._scheduler.bundles[group.id.number]
        for task in tasks if is_removed else ():
            self._stop(task, GROUP_REMOVED)
        return bool(tasks)


def poll_removal(
    watcher: RefWatcher, group: PlacementGroupHandle, check: Callable[[bool], bool]
) -> None:
    """Tells `check` at intervals whether the group has been removed, until it returns False.

    Ray leaves work waiting for ever if it is submitted, retried or restarted in a removed group.
    """

    def checked(error: SerializedError | None) -> None:
        if check(error is GROUP_REMOVED):
            again = partial(poll_removal, watcher, group, check)
            watcher.loop.at(time.monotonic() + CHECK_SECONDS, again)

    _when_ready(watcher, group, checked)


def _when_ready(
    watcher: RefWatcher,
    group: PlacementGroupHandle,
    callback: Callable[[SerializedError | None], None],
) -> None:
    """Calls back with None once the group is ready, or with an error such as `GROUP_REMOVED`."""

    def arrived(result: object) -> None:
        if isinstance(result, ray.exceptions.TaskPlacementGroupRemoved):
            callback(GROUP_REMOVED)
        else:
            callback(error_value(result) if isinstance(result, BaseException) else None)

    watcher.watch(internals.ray_group(group).ready(), arrived)
