"""Where other threads leave requests for an engine that may be in the middle of a step."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from threading import Lock

from headway.engine.messages import Request
from headway.engine.pipeline import Pipeline
from headway.scheduling.queue import FairQueue
from headway.urgency import PriorityClass

MAX_TAKEN = 256
"""The most requests to take in before one step, so that 50,000 at once hold nothing up."""
MAX_WORSE_TAKEN = 16
"""The same for requests of a worse class than the step's."""


@dataclass(eq=False)
class _Submission:
    """Requests that came together with one urgency."""

    ids: deque[str]
    priority_class: PriorityClass


class Inbox:
    """Gives out requests in order of urgency. Any thread may use it."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._wake = pipeline.wake
        self.pause_word = pipeline.pause_word
        """The best class that has come since the last `take`. A worse step pauses on seeing it."""
        self.pause_word[0] = PriorityClass.BULK
        self._lock = Lock()
        self._requests: dict[str, Request] = {}
        self._submissions = FairQueue[_Submission]()  # may still name requests that were cancelled
        self._cancelled: list[str] = []
        self.donations = deque[tuple[str, float]]()
        """Ids of requests that the engine has taken, each with a better priority to give it."""

    def __bool__(self) -> bool:
        return bool(self._requests or self._cancelled or self.donations)

    def submit(self, requests: Iterable[Request]) -> None:
        for urgency, alike in groupby(requests, key=lambda request: request.urgency):
            by_id = {request.id: request for request in alike}
            submission = _Submission(deque(by_id), urgency.priority_class)
            with self._lock:
                self._requests |= by_id
                self._submissions.push(submission, urgency.priority, urgency.tenant)
                self.pause_word[0] = min(int(self.pause_word[0]), submission.priority_class)
        self._wake()

    def donate(self, request_ids: Iterable[str], priority: float) -> None:
        """Gives requests a better priority, because more urgent work waits for them."""
        with self._lock:
            for id in request_ids:
                if (request := self._requests.get(id)) is None:
                    self.donations.append((id, priority))
                elif priority < request.urgency.priority:
                    urgency = replace(request.urgency, priority=priority)
                    self._requests[id] = replace(request, urgency=urgency)
                    submission = _Submission(deque([id]), PriorityClass.of(priority))
                    self._submissions.push(submission, priority, request.urgency.tenant)
            self.pause_word[0] = min(int(self.pause_word[0]), PriorityClass.of(priority))
        self._wake()

    def cancel(self, request_ids: Iterable[str]) -> None:
        """A request that is still here is dropped, and the engine never hears of it."""
        with self._lock:
            self._cancelled += [id for id in request_ids if not self._requests.pop(id, None)]
        self._wake()

    def take(self, running: PriorityClass) -> tuple[list[Request], list[str]]:
        """The next requests, and the ids to abort. `running` is the best class in the engine."""
        requests: list[Request] = []
        with self._lock:
            self.pause_word[0] = PriorityClass.BULK
            while submission := self._submissions.peek():
                running = min(running, submission.priority_class)
                most = MAX_WORSE_TAKEN if submission.priority_class > running else MAX_TAKEN
                if len(requests) >= most:
                    break
                if request := self._requests.pop(submission.ids.popleft(), None):
                    requests.append(request)
                    self._submissions.charge(submission, 1)
                if not submission.ids:
                    self._submissions.remove(submission)
            cancelled, self._cancelled = self._cancelled, []
        return requests, cancelled
