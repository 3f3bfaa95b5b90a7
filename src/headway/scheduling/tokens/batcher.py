"""An encoder's scheduler: whole sequences, packed into batches by tokens, in order of urgency."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from headway.scheduling.queue import FairQueue
from headway.scheduling.starvation import Starvation
from headway.urgency import PriorityClass, Urgency


@dataclass(eq=False)
class BatcherRequest:
    """One caller's sequences, which run in order and may be spread over many batches."""

    urgency: Urgency
    lengths: Sequence[int]
    planned: int = field(default=0, init=False)
    """How many of the sequences have been put in a batch."""


R = TypeVar("R", bound=BatcherRequest)


@dataclass(eq=False)
class EncoderBatch(Generic[R]):
    priority_class: PriorityClass
    spans: dict[R, range] = field(default_factory=dict)
    """Which sequences of each request the batch holds. An entry outlives its request's removal."""
    is_starvation_step: bool = False
    """Whether the batch runs out of order for a starved priority, and so must not pause."""


class Batcher(Generic[R]):
    """Forms an encoder's batches. Each holds one priority class.

    An engine calls `plan`, runs the batch, and calls `commit` when it has ended. A later `plan`
    returns a paused batch again, unless all its requests are gone.
    """

    def __init__(self, batch_tokens: int, starvation: Starvation) -> None:
        """A sequence longer than `batch_tokens` gets a batch to itself."""
        self.requests: set[R] = set()
        self.unfinished: dict[PriorityClass, EncoderBatch[R]] = {}
        self._batch_tokens = batch_tokens
        self._starvation = starvation
        self._queue = FairQueue[R]()  # those with sequences that are not yet planned

    @property
    def best_priority(self) -> float | None:
        """The most urgent priority among the requests, or None if there are none."""
        requests = [each for batch in self.unfinished.values() for each in self._present(batch)]
        if head := self._queue.peek():
            requests.append(head)
        return min((request.urgency.priority for request in requests), default=None)

    def add(self, request: R, now: float) -> None:
        """Queues a request of one sequence or more."""
        self.requests.add(request)
        self._queue.push(request, request.urgency.priority, request.urgency.tenant)
        self._starvation.arrived(request.urgency.priority, now)

    def remove(self, request: R) -> None:
        """Drops what is left of a request, if anything is."""
        if request not in self.requests:
            return
        self.requests.remove(request)
        self._queue.remove(request)
        if not self._queue.has(request.urgency.priority):
            self._starvation.left(request.urgency.priority)
        batch = self.unfinished.get(request.urgency.priority_class)
        if batch and not self._present(batch):
            del self.unfinished[batch.priority_class]

    def plan(self, now: float) -> EncoderBatch[R] | None:
        """The batch to run next: a new one, or a paused one if nothing more urgent waits."""
        best = self.best_priority
        if best is None:
            return None
        if (starved := self._starvation.due(now)) == best:
            starved = None
        priority_class = PriorityClass.of(best if starved is None else starved)
        if priority_class not in self.unfinished:
            self.unfinished[priority_class] = self._fill(EncoderBatch(priority_class), starved)
        batch = self.unfinished[priority_class]
        batch.is_starvation_step = starved is not None
        return batch

    def record(self, batch: EncoderBatch[R], seconds: float, now: float) -> None:
        """Counts `seconds` of a batch's work. A long batch reports its work in parts."""
        priorities = dict.fromkeys(request.urgency.priority for request in self._present(batch))
        if batch.is_starvation_step:
            self._starvation.served_starved(priorities, seconds)
        else:
            self._starvation.served(priorities, seconds, now)

    def commit(self, batch: EncoderBatch[R], seconds: float, now: float) -> list[R]:
        """Records a batch's last `seconds`. Removes and returns the requests that it ends."""
        self.unfinished.pop(batch.priority_class, None)
        self.record(batch, seconds, now)
        ended = [r for r in self._present(batch) if batch.spans[r].stop == len(r.lengths)]
        for request in ended:
            self.remove(request)
        return ended

    def _fill(self, batch: EncoderBatch[R], priority: float | None) -> EncoderBatch[R]:
        """Takes sequences in order, of the batch's class or only of `priority`, while they fit."""
        room = self._batch_tokens
        while (request := self._queue.peek(priority)) and (
            request.urgency.priority_class is batch.priority_class
        ):
            length = request.lengths[request.planned]
            if length > room and batch.spans:
                break
            room -= length
            first = batch.spans[request].start if request in batch.spans else request.planned
            request.planned += 1
            batch.spans[request] = range(first, request.planned)
            self._queue.charge(request, length)  # at once, so that tenants alternate within a batch
            if request.planned == len(request.lengths):
                self._queue.take(request)
        return batch

    def _present(self, batch: EncoderBatch[R]) -> list[R]:
        return [request for request in batch.spans if request in self.requests]
