"""Gives each placement group that has tasks a window of its own, as wide as its bundles."""

from collections.abc import Callable
from functools import partial
from typing import Generic

from headway.runtime.core.results import GROUP_REMOVED
from headway.runtime.loop import Loop
from headway.runtime.placement import PlacementGroupHandle
from headway.runtime.ray.groups import follow
from headway.runtime.ray.watcher import Watcher
from headway.runtime.rpc.serialization import SerializedError
from headway.scheduling.tasks.resources import ResourceDemand, ResourcePool
from headway.scheduling.tasks.scheduler import T, TaskScheduler, TaskState


class GroupWindows(Generic[T]):
    """It also ends a removed group's tasks."""

    def __init__(
        self,
        loop: Loop,
        watcher: Watcher,
        scheduler: TaskScheduler[T],
        stop: Callable[[T, SerializedError], None],
    ) -> None:
        self._loop = loop
        self._watcher = watcher
        self._scheduler = scheduler
        self._stop = stop
        self._tasks: dict[PlacementGroupHandle, set[T]] = {}

    def add(self, task: T, group: PlacementGroupHandle) -> None:
        if group not in self._tasks:
            self._tasks[group] = set()
            bundles = [ResourcePool(ResourceDemand.named(each)) for each in group.bundle_specs]
            self._scheduler.bundles[group.id.number] = bundles
            follow(self._loop, self._watcher, group, partial(self._checked, group))
        self._tasks[group].add(task)

    def _checked(self, group: PlacementGroupHandle, is_removed: bool) -> bool:
        tasks = self._tasks[group] = {
            t for t in self._tasks[group] if t.state is not TaskState.IDLE
        }
        if not tasks:
            del self._tasks[group], self._scheduler.bundles[group.id.number]
        for task in tasks if is_removed else ():
            self._stop(task, GROUP_REMOVED)
        return bool(tasks)
