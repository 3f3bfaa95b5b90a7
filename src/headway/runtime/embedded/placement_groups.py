"""The coordinator's side of placement groups."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from headway.runtime.core.results import GROUP_REMOVED
from headway.runtime.embedded.dispatcher import TaskDispatcher, TaskRecord
from headway.runtime.embedded.object_directory import Peer
from headway.runtime.ids import PlacementGroupID
from headway.runtime.placement import PlacementGroupHandle, PlacementGroupSpec
from headway.runtime.rpc.messages import PackedUrgency, TaskSpec, unpack_urgency
from headway.runtime.rpc.serialization import Value
from headway.scheduling.tasks.autoscaler_demand import Bundles
from headway.scheduling.tasks.resources import (
    ResourceDemand,
    combine_bundles,
    divide_bundles,
    fits_one_node,
)
from headway.scheduling.tasks.scheduler import TaskState

REMOVED_LISTED = 1000
"""How many removed groups `placement_group_table` still lists."""

_Listing = tuple[PlacementGroupID, PlacementGroupSpec, str]


@dataclass(eq=False)
class _GroupRecord:
    id: PlacementGroupID
    spec: PlacementGroupSpec
    namespace: str
    task: TaskRecord
    """Queues for the resources like an actor, and then holds them, but has no worker."""
    creators: tuple[Peer, ...]
    """The creating process and its driver. Unless detached, the group ends once both have."""
    waiting: dict[int, Value] = field(default_factory=dict)
    """The objects to settle once the group is ready, with their values."""

    @property
    def state(self) -> str:
        return "CREATED" if self.task.state is TaskState.RUNNING else "PENDING"


class PlacementGroupTable:
    """The scheduler sees a group's id as a missing input of the tasks in the group, until the
    group's resources are reserved."""

    def __init__(self, dispatcher: TaskDispatcher, driver_of: Callable[[Peer], Peer]) -> None:
        self._directory = dispatcher.directory
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._driver_of = driver_of
        self._live: dict[int, _GroupRecord] = {}
        self._named: dict[tuple[str, str], _GroupRecord] = {}
        self._created_by: dict[Peer, set[int]] = {}
        self._removed = deque[_Listing](maxlen=REMOVED_LISTED)
        dispatcher.groups = self._live.keys()
        dispatcher.when_reserved = self._reserved

    def backlog(self) -> Bundles:
        """The groups' share of the scheduler's backlog."""
        tasks = [group.task for group in self._live.values()]
        return Bundles(task.demand for task in tasks if task.state is TaskState.QUEUED)

    def peer_lost(self, peer: Peer) -> None:
        for group in [self._live[number] for number in self._created_by.pop(peer, ())]:
            if not (group.spec.detached or any(creator.alive for creator in group.creators)):
                self._remove(group)

    def on_create_group(
        self,
        peer: Peer,
        id: PlacementGroupID,
        spec: PlacementGroupSpec,
        namespace: str,
        urgency: PackedUrgency,
    ) -> bool:
        if spec.name and (namespace, spec.name) in self._named:
            return False
        number, bundles = id.number, list(map(ResourceDemand.named, spec.bundles))
        task = TaskRecord(
            range(number, number + 1),
            demand := combine_bundles(bundles),
            unpack_urgency(urgency),
            is_actor=True,
            spec=TaskSpec("a placement group", demand),
            arguments=b"",
            inputs=(),
            config_id=0,
            submitter=peer,
            retries=0,
        )
        group = _GroupRecord(id, spec, namespace, task, (peer, self._driver_of(peer)))
        self._live[number] = group
        if spec.name:
            self._named[namespace, spec.name] = group
        for creator in group.creators:
            if creator.alive:
                self._created_by.setdefault(creator, set()).add(number)
        if fits_one_node(bundles, spec.strategy) and self._scheduler.resources.could_fit(demand):
            self._dispatcher.enqueue(task)
        return True

    def on_watch_group(
        self, peer: Peer, id: PlacementGroupID, object_id: int, value: Value
    ) -> None:
        self._directory.create(object_id, peer, notify=True)
        group = self._live.get(id.number)
        if group and group.state == "PENDING":
            group.waiting[object_id] = value
        else:
            self._directory.settle(object_id, value if group else GROUP_REMOVED)

    def on_remove_group(self, id: PlacementGroupID) -> None:
        if group := self._live.get(id.number):
            self._remove(group)

    def on_find_group(self, namespace: str, name: str) -> PlacementGroupHandle | None:
        group = self._named.get((namespace, name))
        return PlacementGroupHandle(group.id, group.spec.bundles) if group else None

    def on_list_groups(self) -> list[_Listing]:
        return [*self._removed, *((g.id, g.spec, g.state) for g in self._live.values())]

    def _reserved(self, task: TaskRecord) -> None:
        group = self._live[number := task.outputs[0]]
        bundles = list(map(ResourceDemand.named, group.spec.bundles))
        self._scheduler.bundles[number] = divide_bundles(bundles, task.gpus)
        self._scheduler.resolve(number, time.monotonic())
        while group.waiting:
            self._directory.settle(*group.waiting.popitem())

    def _remove(self, group: _GroupRecord) -> None:
        del self._live[number := group.task.outputs[0]]
        if group.spec.name:
            del self._named[group.namespace, group.spec.name]
        for creator in group.creators:
            self._created_by.get(creator, set()).discard(number)
        self._removed.append((group.id, group.spec, "REMOVED"))
        for task in self._scheduler.in_group(number):
            self._dispatcher.stop(task, GROUP_REMOVED)
        self._scheduler.bundles.pop(number, None)
        self._dispatcher.fail(group.task, GROUP_REMOVED)
        self._dispatcher.start_soon()
        for object_id in group.waiting:
            self._directory.settle(object_id, GROUP_REMOVED)
