"""How `get`, `wait` and `await` block on objects."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from math import inf
from operator import attrgetter

from headway.runtime.core.actor_caller import ActorCaller
from headway.runtime.core.objects import ObjectTable, Ref
from headway.runtime.scope import PendingIds, TaskScope, current_scope, while_blocked
from headway.urgency import current_urgency

_is_expected = attrgetter("expected")


class WaitManager:
    """While a task waits, it gives up its CPUs, and donates its priority to what it waits for."""

    def __init__(self, objects: ObjectTable, calls: ActorCaller) -> None:
        self.task: TaskScope | None = None
        """The task that this worker is running, if any."""
        self.wait_as_task = objects.loop.wait
        """How a task blocks. Ray replaces it, so that Ray too sees that the task is blocked."""
        self._loop = objects.loop
        self._coordinator = objects.coordinator
        self._objects = objects
        self._calls = calls
        self._blocked: dict[TaskScope, int] = {}  # open waits, which may outlive their task

    def block(self, refs: list[Ref], ready: Callable[[], bool], timeout: float | None) -> bool:
        task = None if timeout == 0 else self.task
        all_expected = all(map(_is_expected, refs))
        if all_expected and not (task or current_scope.get() or current_urgency().is_set):
            return self._loop.wait(ready, timeout)  # there is nothing to fetch, free or donate
        try:
            with self._loop:
                self._begin([ref for ref in refs if ref.value is None], task)
            with (while_blocked.get() or nullcontext)():
                return (self.wait_as_task if task else self._loop.wait)(ready, timeout)
        finally:
            if task:
                with self._loop:
                    self._end(task)

    def watch(self, ref: Ref, callback: Callable[[], None]) -> Callable[[], None]:
        """Begins a wait that does not block. Returns `callback`, wrapped so as to end the wait."""
        if ref.value is not None:
            return callback
        self._begin([ref], task := self.task)
        if not task:
            return callback

        def end_and_call() -> None:
            self._end(task)
            callback()

        return end_and_call

    def _begin(self, pending: list[Ref], task: TaskScope | None) -> None:
        if task:
            self._blocked[task] = self._blocked.get(task, 0) + 1
            shared = [ref.id for ref in pending if ref.shared]
            self._coordinator.task_blocked(shared, len(shared) < len(pending))
        self._objects.fetch(pending)
        urgency = current_urgency()
        priority = urgency.priority if urgency.is_set else inf
        if scope := current_scope.get():
            priority = min(priority, scope.donated_priority)
            if scope.awaited is None:
                scope.awaited = PendingIds()
            scope.awaited.add([ref.id for ref in pending], self.is_pending)
        if priority < inf:
            self.donate(pending, priority)

    def _end(self, task: TaskScope) -> None:
        if (left := self._blocked.pop(task, 1) - 1) > 0:
            self._blocked[task] = left
        elif task is self.task:
            self._coordinator.task_unblocked()

    def donate_to_running(self, scope: TaskScope, priority: float) -> None:
        """Passes a donation to a running task or call on to all that it waits for."""
        if priority < scope.donated_priority:
            scope.donated_priority = priority
            if scope.when_donated:
                scope.when_donated(priority)
            self.donate(filter(None, map(self._find, scope.awaited or ())), priority)

    def donate(self, refs: Iterable[Ref], priority: float) -> None:
        """This process raises its own actor calls, and the coordinator all other work."""
        stack, elsewhere = list(refs), []
        while stack:
            ref = stack.pop()
            if ref.value is None and priority < ref.priority:
                ref.priority = priority
                if call := self._calls.unfinished.get(ref.id):
                    stack += self._calls.donate(call, priority)
                else:
                    elsewhere.append(ref.id)
        if elsewhere:
            self._coordinator.donate(elsewhere[::-1], priority)

    def is_pending(self, id: int) -> bool:
        return bool((ref := self._find(id)) and ref.value is None)

    def on_donate_to_call(self, object_id: int, priority: float) -> None:
        if call := self._calls.unfinished.get(object_id):
            self.donate(call.outputs, priority)

    def _find(self, id: int) -> Ref | None:
        call = self._calls.unfinished.get(id)
        return call.outputs[0] if call else self._objects.find(id)
