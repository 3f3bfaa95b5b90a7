"""Waiting for objects: it lends a task's CPUs, and donates the waiter's priority."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from math import inf
from operator import attrgetter

from headway.runtime.core.actor_caller import Calls
from headway.runtime.core.objects import ObjectTable, Ref
from headway.runtime.loop import Loop
from headway.runtime.rpc.links import MessageLink
from headway.runtime.scope import TaskScope, Trail, current_scope, while_blocked
from headway.urgency import current_urgency

_is_expected = attrgetter("expected")


class Waits:
    def __init__(self, loop: Loop, hub: MessageLink, objects: ObjectTable, calls: Calls) -> None:
        self.task: TaskScope | None = None
        """The task whose CPUs this process holds, and gives up while it waits."""
        self.wait_as_task = loop.wait
        """A backend may need a task to block in a way of its own."""
        self._loop = loop
        self._hub = hub
        self._objects = objects
        self._calls = calls
        self._blocked: dict[
            TaskScope, int
        ] = {}  # the number of waits; a task may leave some behind

    def block(self, refs: list[Ref], ready: Callable[[], bool], timeout: float | None) -> bool:
        task = None if timeout == 0 else self.task
        known = all(map(_is_expected, refs))
        if known and not (task or current_scope.get() or current_urgency().is_set):
            return self._loop.wait(ready, timeout)
        try:
            with self._loop:
                self.begin([ref for ref in refs if ref.value is None], task)
            with (while_blocked.get() or nullcontext)():
                return (self.wait_as_task if task else self._loop.wait)(ready, timeout)
        finally:
            if task:
                with self._loop:
                    self.end(task)

    def watch(self, ref: Ref, callback: Callable[[], None]) -> Callable[[], None]:
        """Begins a wait that ends with a callback, and returns the one to call. Hold the lock."""
        if ref.value is not None:
            return callback
        self.begin([ref], task := self.task)
        if not task:
            return callback

        def end_and_call() -> None:
            self.end(task)
            callback()

        return end_and_call

    def begin(self, pending: list[Ref], task: TaskScope | None) -> None:
        if task:
            self._blocked[task] = self._blocked.get(task, 0) + 1
            self._hub.send("blocked", [ref.id for ref in pending if ref.shared])
        self._objects.fetch(pending)
        urgency = current_urgency()
        priority = urgency.priority if urgency.is_set else inf
        if scope := current_scope.get():
            priority = min(priority, scope.lifted)
            if scope.awaited is None:
                scope.awaited = Trail()
            scope.awaited.add([ref.id for ref in pending], self.is_pending)
        if priority < inf:
            self.donate(pending, priority)

    def end(self, task: TaskScope) -> None:
        if (left := self._blocked.pop(task, 1) - 1) > 0:
            self._blocked[task] = left
        elif task is self.task:
            self._hub.send("unblocked")

    def lift(self, scope: TaskScope, priority: float) -> None:
        """Running work has been donated to, and so is all that it waits for."""
        if priority < scope.lifted:
            scope.lifted = priority
            if scope.when_donated:
                scope.when_donated(priority)
            self.donate(filter(None, map(self._find, scope.awaited or ())), priority)

    def donate(self, refs: Iterable[Ref], priority: float) -> None:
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
            self._hub.send("donate", elsewhere[::-1], priority)

    def is_pending(self, id: int) -> bool:
        return bool((ref := self._find(id)) and ref.value is None)

    def on_donate(self, object_id: int, priority: float) -> None:
        if call := self._calls.unfinished.get(object_id):
            self.donate(call.outputs, priority)

    def _find(self, id: int) -> Ref | None:
        call = self._calls.unfinished.get(id)
        return call.outputs[0] if call else self._objects.find(id)
