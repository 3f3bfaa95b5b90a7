"""The hub's side of placement groups."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from headway.runtime.core.results import GROUP_REMOVED
from headway.runtime.embedded.dispatcher import Dispatcher
from headway.runtime.embedded.object_directory import Directory, Peer
from headway.runtime.embedded.task_record import TaskRecord
from headway.runtime.placement import PlacementGroupHandle, PlacementGroupID, PlacementGroupSpec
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


@dataclass(eq=False)
class _Reservation:
    id: PlacementGroupID
    spec: PlacementGroupSpec
    namespace: str
    job: TaskRecord
    """Waits in line for the resources like an actor, and holds them, but has no process."""
    owners: tuple[Peer, ...]
    """It lasts while one of these does, unless it is detached."""
    waiting: dict[int, Value] = field(default_factory=dict)
    """The objects to settle once it is ready, with their values."""

    @property
    def state(self) -> str:
        return "CREATED" if self.job.state is TaskState.RUNNING else "PENDING"


class Reservations:
    """To the scheduler a group's id is an object's, which the work in the group waits for."""

    def __init__(
        self, directory: Directory, dispatcher: Dispatcher, program_of: Callable[[Peer], Peer]
    ) -> None:
        self._directory = directory
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._program_of = program_of
        self._live: dict[int, _Reservation] = {}
        self._named: dict[tuple[str, str], _Reservation] = {}
        self._owned: dict[Peer, set[int]] = {}
        self._removed = deque[tuple[PlacementGroupID, PlacementGroupSpec, str]](
            maxlen=REMOVED_LISTED
        )
        dispatcher.groups = self._live.keys()
        dispatcher.when_reserved = self._reserved

    def backlog(self) -> Bundles:
        """The part of the scheduler's that is groups."""
        jobs = [group.job for group in self._live.values()]
        return Bundles(job.demand for job in jobs if job.state is TaskState.QUEUED)

    def peer_lost(self, peer: Peer) -> None:
        for group in [self._live[number] for number in self._owned.pop(peer, ())]:
            if not (group.spec.detached or any(owner.alive for owner in group.owners)):
                self._remove(group)

    def on_create_group(
        self,
        peer: Peer,
        question: int,
        id: PlacementGroupID,
        spec: PlacementGroupSpec,
        namespace: str,
        urgency: PackedUrgency,
    ) -> None:
        is_new = not (spec.name and (namespace, spec.name) in self._named)
        peer.link.send("answer", question, is_new)
        if not is_new:
            return
        number, bundles = id.number, list(map(ResourceDemand.named, spec.bundles))
        job = TaskRecord(
            range(number, number + 1),
            demand := combine_bundles(bundles),
            unpack_urgency(urgency),
            is_actor=True,
            spec=TaskSpec("a placement group", demand),
            arguments=b"",
            inputs=(),
            program=0,
            submitter=peer,
            retries=0,
        )
        group = _Reservation(id, spec, namespace, job, (peer, self._program_of(peer)))
        self._live[number] = group
        if spec.name:
            self._named[namespace, spec.name] = group
        for owner in group.owners:
            if owner.alive:
                self._owned.setdefault(owner, set()).add(number)
        if fits_one_node(bundles, spec.strategy) and self._scheduler.resources.could_fit(demand):
            self._dispatcher.enqueue(job)

    def on_await_group(
        self, peer: Peer, question: int, id: PlacementGroupID, object_id: int, value: Value
    ) -> None:
        self._directory.create(object_id, peer, notify=True)
        group = self._live.get(id.number)
        if group and group.state == "PENDING":
            group.waiting[object_id] = value
        else:
            self._directory.settle(object_id, value if group else GROUP_REMOVED)
        peer.link.send("answer", question, None)

    def on_remove_group(self, peer: Peer, question: int, id: PlacementGroupID) -> None:
        if group := self._live.get(id.number):
            self._remove(group)
        peer.link.send("answer", question, None)

    def on_find_group(self, peer: Peer, question: int, namespace: str, name: str) -> None:
        group = self._named.get((namespace, name))
        peer.link.send(
            "answer", question, group and PlacementGroupHandle(group.id, group.spec.bundles)
        )

    def on_list_groups(self, peer: Peer, question: int) -> None:
        live = [(group.id, group.spec, group.state) for group in self._live.values()]
        peer.link.send("answer", question, [*self._removed, *live])

    def _reserved(self, job: TaskRecord) -> None:
        group = self._live[number := job.outputs[0]]
        bundles = list(map(ResourceDemand.named, group.spec.bundles))
        self._scheduler.bundles[number] = divide_bundles(bundles, job.gpus)
        self._scheduler.resolve(number, time.monotonic())
        while group.waiting:
            self._directory.settle(*group.waiting.popitem())

    def _remove(self, group: _Reservation) -> None:
        del self._live[number := group.job.outputs[0]]
        if group.spec.name:
            del self._named[group.namespace, group.spec.name]
        for owner in group.owners:
            self._owned.get(owner, set()).discard(number)
        self._removed.append((group.id, group.spec, "REMOVED"))
        for job in self._scheduler.in_group(number):
            self._dispatcher.stop(job, GROUP_REMOVED)
        self._scheduler.bundles.pop(number, None)
        self._dispatcher.fail(group.job, GROUP_REMOVED)
        self._dispatcher.start_soon()
        for object_id in group.waiting:
            self._directory.settle(object_id, GROUP_REMOVED)
