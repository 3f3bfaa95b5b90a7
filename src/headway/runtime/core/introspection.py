"""The introspection that both backends share: the current task, and this process's actor calls."""

from abc import abstractmethod
from contextlib import suppress
from typing import Any

from headway.exceptions import RayError
from headway.runtime.assignment import unpack_assignment
from headway.runtime.core.actor_caller import OutgoingCall
from headway.runtime.core.client import CoreClient
from headway.runtime.core.objects import Ref
from headway.runtime.core.task_states import RUNNING_CALLS
from headway.runtime.introspection import CurrentTask, Introspection, TaskReport
from headway.runtime.routing import ControlOptions
from headway.runtime.scope import current_scope
from headway.scheduling.slots import CONTROL

_ANSWER_SECONDS = 5
"""How long an actor gets to say which calls it runs. A call that holds the GIL delays it."""


class CoreIntrospection(Introspection):
    def __init__(self, client: CoreClient) -> None:
        super().__init__()
        self._client = client

    @abstractmethod
    def _is_cancelled(self, task_id: int) -> bool: ...

    @abstractmethod
    def _tasks(self) -> list[TaskReport]:
        """Without actors' calls."""

    def current_task(self) -> CurrentTask | None:
        """In an actor, code outside any call counts as the constructor's."""
        if task := self.task:
            id, name, function = task
            named = function if hasattr(function, "__qualname__") else type(function)
            path = f"{named.__module__}.{named.__name__}"  # type: ignore[attr-defined]
            return CurrentTask(id, name, path, self._is_cancelled(id))
        if self.actor is None:
            return None
        (id, class_name), scope = self.actor, current_scope.get()
        method, is_cancelled = "__init__", False
        for call in list(self._client.running_calls.values()):
            if call.scope is scope:
                id, method, is_cancelled = call.id, call.method, call.cancelled
                break
        return CurrentTask(id, f"{class_name}.{method}", f"{class_name}.{method}", is_cancelled)

    def tasks(self) -> list[TaskReport]:
        listed = [task for task in self._tasks() if unpack_assignment(task.assignment).is_listed]
        return listed + self._calls()

    def _calls(self) -> list[TaskReport]:
        """Calls go straight to their actors, so only their caller can list them all."""
        client, job = self._client, self.job_id()
        with client.loop:
            ended = list(client.calls.ended)
            unfinished = [
                (call, actor, client.calls.actor_of(call))
                for id, call in client.calls.unfinished.items()
                if id == call.id and not call.route and call.urgency.priority != CONTROL
                if (actor := call.actor or call.destination)
            ]
        running = self._running_calls({actor for _, actor, server in unfinished if server})
        return [
            TaskReport(id, method, "FAILED" if error else "FINISHED", job, error, actor=actor)
            for id, method, actor, error in ended
        ] + [
            TaskReport(call.id, call.method, _state(call, running, server), job, actor=actor.id)
            for call, actor, server in unfinished
        ]

    def _running_calls(self, actors: set[Ref]) -> set[int]:
        client, running, options = self._client, set[int](), ControlOptions()
        answers: list[Any] = [client.call(ref, RUNNING_CALLS, ((), {}), options) for ref in actors]
        if answers:
            client.wait(answers, len(answers), _ANSWER_SECONDS)
        for answer in answers:
            with suppress(RayError):  # the actor is dead or stalled
                running.update(client.get([answer], 0)[0])
        return running


def _state(call: OutgoingCall, running: set[int], server: object) -> str:
    if call.id in running:
        return "RUNNING"
    if any(ref.value is None for ref in call.inputs):
        return "PENDING_ARGS_AVAIL"
    return "PENDING_ACTOR_TASK_ORDERING_OR_CONCURRENCY" if server else "PENDING_NODE_ASSIGNMENT"
