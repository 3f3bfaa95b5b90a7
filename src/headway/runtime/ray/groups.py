"""Placement groups on Ray."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from ray.util import scheduling_strategies
from ray.util.placement_group import PlacementGroup

from headway.runtime.core.client import CoreClient
from headway.runtime.core.results import GROUP_REMOVED
from headway.runtime.loop import Loop
from headway.runtime.options import ResourceOptions
from headway.runtime.placement import (
    PlacementGroupHandle,
    PlacementGroupID,
    PlacementGroupManager,
    PlacementGroupSpec,
    group_name_taken,
)
from headway.runtime.ray.errors import as_value
from headway.runtime.ray.watcher import Watcher
from headway.runtime.refs import ObjectRef
from headway.runtime.rpc.serialization import SerializedError

CHECK_SECONDS = 0.5
_JOB_DIGITS = 8
"""A group's id ends with that of the job that made it."""


class RayGroups(PlacementGroupManager):
    def __init__(self, client: CoreClient, watcher: Watcher) -> None:
        self._client = client
        self._watcher = watcher

    def create(self, spec: PlacementGroupSpec) -> PlacementGroupID:
        if spec.name and self.find(spec.name):
            raise group_name_taken(spec.name)
        lifetime = "detached" if spec.detached else None
        made = ray.util.placement_group(spec.bundles, spec.strategy, spec.name, lifetime)
        return PlacementGroupID(made.id.hex())

    def ready(self, group: PlacementGroupHandle) -> ObjectRef:
        objects = self._client.objects
        packed = objects.pack(group)
        with self._client.loop:
            ref = objects.new(shared=True)
            _when_decided(self._watcher, group, lambda error: objects.settle(ref, error or packed))
        return ref

    def remove(self, group: PlacementGroupHandle) -> None:
        ray.util.remove_placement_group(_theirs(group))

    def find(self, name: str) -> PlacementGroupHandle | None:
        try:
            found = ray.util.get_placement_group(name)
        except ValueError:
            return None
        return PlacementGroupHandle(PlacementGroupID(found.id.hex()), found.bundle_specs)

    def table(self) -> dict[str, dict[str, Any]]:
        rows = ray.util.placement_group_table().items()
        return {id: row | {"creator": id[-_JOB_DIGITS:]} for id, row in rows}


class _InGroup(scheduling_strategies.PlacementGroupSchedulingStrategy):
    def __repr__(self) -> str:
        """Alike only for strategies that are, since Ray's functions are looked up by it."""
        return f"{self.placement_group.id.hex()}[{self.placement_group_bundle_index}]"


def ray_strategy(options: ResourceOptions) -> dict[str, Any]:
    """Ray's options for where a task or an actor runs."""
    if (place := options.demand.place) and (group := options.group):
        return {"scheduling_strategy": _InGroup(_theirs(group), place.bundle, False)}
    return {"scheduling_strategy": "SPREAD"} if options.scheduling_strategy == "SPREAD" else {}


def follow(
    loop: Loop, watcher: Watcher, group: PlacementGroupHandle, step: Callable[[bool], bool]
) -> None:
    """Tells `step` whether the group has been removed, now and then, until it returns False.

    Ray leaves work waiting for ever if it is submitted, retried or restarted in a removed group.
    """

    def checked(error: SerializedError | None) -> None:
        if step(error is GROUP_REMOVED):
            loop.at(time.monotonic() + CHECK_SECONDS, partial(follow, loop, watcher, group, step))

    _when_decided(watcher, group, checked)


def _when_decided(
    watcher: Watcher, group: PlacementGroupHandle, outcome: Callable[[SerializedError | None], None]
) -> None:
    """Gives None once the group is ready, or else an error such as `GROUP_REMOVED`."""

    def decided(_: object, error: BaseException | None) -> None:
        if isinstance(error, ray.exceptions.TaskPlacementGroupRemoved):
            outcome(GROUP_REMOVED)
        else:
            outcome(as_value(error) if error else None)

    watcher.watch(_theirs(group).ready(), decided)


def _theirs(group: PlacementGroupHandle) -> PlacementGroup:
    return PlacementGroup(ray.PlacementGroupID(bytes.fromhex(group.id)), group.bundle_specs)
