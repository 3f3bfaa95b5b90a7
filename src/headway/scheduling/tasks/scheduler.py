"""The task graph: which task starts next, on what resources, and at whose priority."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from heapq import heappop, heappush
from itertools import count
from typing import Generic, TypeVar

from headway.scheduling.queue import SLACK, FairQueue
from headway.scheduling.starvation import Starvation
from headway.scheduling.tasks.head_index import HeadIndex, first_to_start, is_bulk
from headway.scheduling.tasks.resources import ResourceDemand, ResourcePool
from headway.urgency import Urgency

FEW_DEMANDS = 32
"""With up to this many distinct demands, scanning their queues is quicker than a `HeadIndex`."""


class TaskState(Enum):
    IDLE = auto()  # not in the scheduler
    PENDING = auto()  # some of its inputs do not exist yet
    QUEUED = auto()
    RESERVED = auto()  # will take over the resources of a running task
    RUNNING = auto()
    BLOCKED = auto()  # running, but waiting for objects, and so without its CPUs


@dataclass(slots=True, eq=False)
class Task:
    outputs: range
    demand: ResourceDemand
    urgency: Urgency
    is_actor: bool
    """An actor holds its resources until it dies, so no task waits for them to come free."""
    state: TaskState = TaskState.IDLE
    awaited: Sequence[int] = ()
    """The objects that the task is pending or blocked on."""
    missing: int = 0
    """How many of a pending task's inputs do not exist yet."""
    arrival: int = 0
    started: float = 0.0
    bulk: bool = False
    """Whether the task started as bulk work, on CPUs that more urgent tasks may borrow."""
    gpus: tuple[int, ...] = ()
    pool: ResourcePool = field(init=False)
    """The pool that the task started in: the machine's, or a bundle's."""


T = TypeVar("T", bound=Task)


class TaskScheduler(Generic[T]):
    """Starts tasks in order of urgency, once their inputs exist and their resources are free.

    Each distinct demand has its own queue, so a task that waits for a GPU holds up no CPU task.
    """

    def __init__(self, total: ResourceDemand, starvation: Starvation) -> None:
        self.resources = ResourcePool(total)
        self.bundles: dict[int, list[ResourcePool]] = {}
        """The bundles of each placement group that is ready. A group's work runs only in them."""
        self.producers: dict[int, T] = {}
        """Every task in the scheduler, by each of its outputs."""
        self._consumers: dict[int, dict[T, None]] = {}  # pending tasks, by missing input
        self._queues: dict[ResourceDemand, FairQueue[T]] = {}  # running tasks are their taken items
        self.queued: dict[float, int] = {}
        """How many tasks are waiting for resources, by priority."""
        self._priorities: list[float] = []  # a heap; includes every key of `queued`
        self._index: HeadIndex[T] | None = None
        self._members: dict[int, dict[T, None]] = {}  # the tasks of each placement group
        self._machine = (self.resources,)
        self._arrivals = count()
        self._starvation = starvation
        self._starved_task: T | None = None  # runs in a starvation turn

    def add(self, task: T, missing: Sequence[int], now: float) -> None:
        """`missing` are the distinct inputs that do not exist yet. The task must fit its pool."""
        for output in task.outputs:
            self.producers[output] = task
        if place := task.demand.place:
            self._members.setdefault(place.group, {})[task] = None
        task.arrival = next(self._arrivals)
        task.state, task.awaited, task.missing = TaskState.PENDING, missing, len(missing)
        for input in missing:
            self._consumers.setdefault(input, {})[task] = None
        if not missing:
            self._enqueue(task, now)

    def backlog(self) -> dict[ResourceDemand, int]:
        """How many tasks are waiting for resources, by demand."""
        return {demand: len(queue) for demand, queue in self._queues.items() if len(queue)}

    def load(self) -> dict[ResourceDemand, int]:
        """How many tasks hold resources or are waiting for them, by demand."""
        return {demand: queue.size for demand, queue in self._queues.items() if queue.size}

    def consumers(self, object_id: int) -> list[T]:
        return list(self._consumers.get(object_id, ()))

    def resolve(self, object_id: int, now: float) -> None:
        """Notes that an object exists, and queues the tasks that lacked only that input."""
        for task in self._consumers.pop(object_id, ()):
            task.missing -= 1
            if not task.missing:
                self._enqueue(task, now)

    def start_next(self, now: float) -> T | None:
        """Gives a task its resources and returns it, if any can start."""
        if not self.queued:
            return None
        starved = None if self._starved_task else self._starvation.due(now)
        if self._index:
            start = self._index.choose(starved)
            if len(self._queues) < FEW_DEMANDS // 2 and self._index.build_cost <= 0:
                self._index = None
        else:
            heads = self._heads(None)
            if starved is not None:
                heads = self._heads(starved) + heads
            start = first_to_start(heads, self._pools_for, set())
        if start is None:
            return None
        task, pool = start
        task.pool = pool
        self._start(task, now, in_order=starved is None or self.is_next(task))
        return task

    def best_priority(self) -> float:
        """The most urgent priority that is queued. `queued` must not be empty."""
        while self._priorities[0] not in self.queued:
            heappop(self._priorities)
        return self._priorities[0]

    def in_group(self, group: int) -> list[T]:
        return list(self._members.get(group, ()))

    def is_next(self, task: T) -> bool:
        """Whether the task heads its demand's queue. If not, adding it lets nothing start."""
        return task.state is TaskState.QUEUED and self._queues[task.demand].peek() is task

    def reserve(
        self, leader: T, last: T, limit: int, fits: Callable[[T], bool], now: float
    ) -> list[T]:
        """Reserves the tasks that would get the running `leader`'s resources in turn anyway, so
        that its worker can be sent them in advance.

        They follow `last`, which is the leader or the last task reserved behind it. With nothing
        queued, a task may follow the task whose output is its only missing input. Each reserved
        task must go to `start_reserved` in order, or to `unreserve` in reverse order.
        """
        demand, urgency = leader.demand, leader.urgency
        queue, priority = self._queues[demand], urgency.priority
        if self._starved_task or self._starvation.due(now) is not None:
            return []
        if leader.bulk != (priority > 0):
            return []
        has_other_demands = self.queued.get(priority, 0) > queue.count(priority)
        if has_other_demands or (self.queued and self.best_priority() < priority):
            return []
        reserved: list[T] = []
        while len(reserved) < limit and (task := queue.peek() or self._sole_consumer(last)):
            alike = task.demand == demand and (task.urgency is urgency or task.urgency == urgency)
            if task.is_actor or not (alike and fits(task)):
                break
            if task.missing:
                del self._consumers[last.outputs[0]]
                task.awaited = last.outputs
                queue.push(task, priority, urgency.tenant)
            else:
                self._count_out(priority)
            queue.take(task)
            task.state = TaskState.RESERVED
            reserved.append(last := task)
        if reserved and self._index:
            self._note_change(last)
        if reserved and priority in self.queued:
            self._starvation.served([priority], 0, now)
        return reserved

    def unreserve(self, task: T, now: float) -> None:
        queue = self._queues[task.demand]
        if self._index:
            self._note_change(task)
        if task.missing:
            queue.remove(task)
            task.state = TaskState.PENDING
            self._consumers.setdefault(task.awaited[0], {})[task] = None
        elif queue.seniority(task)[0] == task.urgency.priority:
            queue.put_back(task)
            self._count_in(task, now)
        else:  # a donation has changed its priority meanwhile
            queue.remove(task)
            self._enqueue(task, now)

    def start_reserved(self, finished: T, reserved: T, seconds: float, now: float) -> None:
        """Removes a task that ran for `seconds`, and gives its resources to the next reserved."""
        if finished.state is TaskState.BLOCKED:
            self.unblock(finished)
        for output in finished.outputs:
            del self.producers[output]
        if place := finished.demand.place:
            self._leave_group(finished, place.group)
        if self._index:
            self._note_change(finished)
        queue = self._queues[finished.demand]
        queue.charge(finished, seconds)
        queue.remove(finished)
        self._starvation.served((), seconds, now)
        finished.state, reserved.state = TaskState.IDLE, TaskState.RUNNING
        reserved.awaited, reserved.missing = (), 0
        reserved.started, reserved.bulk, reserved.gpus = now, finished.bulk, finished.gpus
        reserved.pool = finished.pool

    def block(self, task: T, awaited: Sequence[int]) -> None:
        """Frees the CPUs of a running task that waits for objects."""
        if task.state is TaskState.RUNNING:
            task.state = TaskState.BLOCKED
            task.pool.change_cpus(-task.demand.cpus, bulk=task.bulk)
            if self._index:
                self._note_change(task)
        task.awaited = awaited
        # Children go first, or every queued parent would start and hold a process before them.
        for object_id in reversed(awaited):
            if (child := self.producers.get(object_id)) and child.state is TaskState.QUEUED:
                self._queues[child.demand].promote(child)
                if self._index:
                    self._note_change(child)

    def unblock(self, task: T) -> None:
        """Gives the task its CPUs back at once, even if they are taken: waiting could deadlock."""
        if task.state is TaskState.BLOCKED:
            task.state, task.awaited = TaskState.RUNNING, ()
            task.pool.change_cpus(task.demand.cpus, bulk=task.bulk)
            if self._index:
                self._note_change(task)

    def remove(self, task: T, now: float) -> None:
        """Removes a task in any state but `RESERVED`. A retry adds the same task again."""
        for output in task.outputs:
            del self.producers[output]
        if place := task.demand.place:
            self._leave_group(task, place.group)
        if task.state is TaskState.PENDING:
            for input in task.awaited:
                consumers = self._consumers.get(input, {})
                consumers.pop(task, None)
                if not consumers:
                    self._consumers.pop(input, None)
        else:
            if task.state is not TaskState.QUEUED:
                self._stop(task, now)
            self._dequeue(task)
        task.state, task.awaited = TaskState.IDLE, ()

    def donate(
        self, object_ids: Iterable[int], priority: float, now: float
    ) -> tuple[list[T], list[int]]:
        """Gives `priority` to the less urgent tasks that these objects depend on, transitively.

        Returns those of the tasks that have started, and the objects that no task here makes.
        """
        stack, started, elsewhere = list(object_ids)[::-1], [], []
        while stack:
            object_id = stack.pop()
            task = self.producers.get(object_id)
            if task is None:
                elsewhere.append(object_id)
            elif priority < task.urgency.priority:
                queued = task.state is TaskState.QUEUED
                if queued:
                    self._dequeue(task)
                task.urgency = replace(task.urgency, priority=priority, is_set=True)
                if queued:
                    self._enqueue(task, now)
                elif task.state is not TaskState.PENDING:
                    started.append(task)
                stack += reversed(task.awaited)
        return started, elsewhere

    def _sole_consumer(self, task: T) -> T | None:
        """The only consumer of a task's only output, if that is its only missing input."""
        consumers = self._consumers.get(task.outputs[0], ())
        if len(consumers) == len(task.outputs) == 1:
            (consumer,) = consumers
            return consumer if consumer.missing == 1 else None
        return None

    def _heads(self, priority: float | None) -> list[T]:
        heads = []
        for queue in self._queues.values():  # a comprehension would cost a frame
            if task := queue.peek(priority):
                heads.append(task)
        if len(heads) > 1:
            heads.sort(key=lambda task: (task.urgency.priority, task.arrival))
        return heads

    def _pools_for(self, demand: ResourceDemand) -> Sequence[ResourcePool]:
        place = demand.place
        return place.among(self.bundles.get(place.group, ())) if place else self._machine

    def _note_change(self, task: T) -> None:
        assert self._index
        self._index.changed.add((task.demand, self._queues[task.demand].seniority(task)[0]))

    def _leave_group(self, task: T, group: int) -> None:
        del self._members[group][task]
        if not self._members[group]:
            del self._members[group]

    def _enqueue(self, task: T, now: float) -> None:
        queue = self._queues.get(task.demand)
        if queue is None:
            if not self._index:
                self._queues = {key: each for key, each in self._queues.items() if each.size}
                if len(self._queues) >= FEW_DEMANDS:
                    self._index = HeadIndex(self._queues, self._pools_for)
            queue = self._queues[task.demand] = FairQueue()
        queue.push(task, task.urgency.priority, task.urgency.tenant)
        if self._index:
            self._note_change(task)
        self._count_in(task, now)

    def _dequeue(self, task: T) -> None:
        if task.state is TaskState.QUEUED:
            self._count_out(task.urgency.priority)
        if self._index:
            self._note_change(task)
        self._queues[task.demand].remove(task)

    def _count_in(self, task: T, now: float) -> None:
        task.state, task.awaited = TaskState.QUEUED, ()
        priority = task.urgency.priority
        if priority in self.queued:
            self.queued[priority] += 1
        else:
            self.queued[priority] = 1
            self._starvation.arrived(priority, now)
            if not self._priorities or self._priorities[0] != priority:
                heappush(self._priorities, priority)
                if len(self._priorities) > 2 * len(self.queued) + SLACK:
                    self._priorities = sorted(self.queued)

    def _count_out(self, priority: float) -> None:
        self.queued[priority] -= 1
        if not self.queued[priority]:
            del self.queued[priority]
            self._starvation.left(priority)

    def _start(self, task: T, now: float, *, in_order: bool) -> None:
        priority, bulk = task.urgency.priority, is_bulk(task)
        if in_order and self.queued[priority] > 1:
            self._starvation.served([priority], 0, now)
        elif not (in_order or task.is_actor):
            self._starved_task = task
        self._queues[task.demand].take(task)
        if self._index:
            self._note_change(task)
        self._count_out(priority)
        task.state, task.started, task.bulk = TaskState.RUNNING, now, bulk
        task.pool.change_cpus(task.demand.cpus, bulk=bulk)
        if task.demand.gpus or task.demand.custom:
            task.gpus = task.pool.take_non_cpu(task.demand)
        task.pool.actor_cpus += task.demand.cpus * task.is_actor

    def _stop(self, task: T, now: float) -> None:
        if task.state is TaskState.RUNNING:
            task.pool.change_cpus(-task.demand.cpus, bulk=task.bulk)
        if task.demand.gpus or task.demand.custom:
            task.pool.release_non_cpu(task.demand, task.gpus)
        if task.is_actor:
            task.pool.actor_cpus -= task.demand.cpus
            return
        seconds = now - task.started
        self._queues[task.demand].charge(task, seconds)
        if task is self._starved_task:
            self._starved_task = None
            self._starvation.served_starved([task.urgency.priority], seconds)
        else:
            self._starvation.served((), seconds, now)
