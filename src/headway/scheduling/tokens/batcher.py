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
    """How many of them have been put in a batch."""


J = TypeVar("J", bound=BatcherRequest)


@dataclass(eq=False)
class EncoderBatch(Generic[J]):
    priority_class: PriorityClass
    spans: dict[J, range] = field(default_factory=dict)
    """Which sequences of each job it holds. They stay when their job is removed."""
    is_starvation_step: bool = False
    """Whether it runs out of order, for a starved priority. It then must not pause."""


class Batcher(Generic[J]):
    """An engine calls `plan`, runs the batch, and calls `commit` when it has ended.

    A batch that it paused instead comes back from a later `plan`, unless all its jobs are gone.
    """

    def __init__(self, batch_tokens: int, starvation: Starvation) -> None:
        """A sequence longer than `batch_tokens` gets a batch to itself."""
        self.jobs: set[J] = set()
        self.unfinished: dict[PriorityClass, EncoderBatch[J]] = {}
        self._batch_tokens = batch_tokens
        self._starvation = starvation
        self._queue = FairQueue[J]()  # a job is taken once all its sequences are planned

    @property
    def best_priority(self) -> float | None:
        """Of all the jobs. None if there are none."""
        jobs = [job for batch in self.unfinished.values() for job in self._present(batch)]
        if head := self._queue.peek():
            jobs.append(head)
        return min((job.urgency.priority for job in jobs), default=None)

    def add(self, job: J, now: float) -> None:
        """Queues a job of one sequence or more."""
        self.jobs.add(job)
        self._queue.push(job, job.urgency.priority, job.urgency.tenant)
        self._starvation.arrived(job.urgency.priority, now)

    def remove(self, job: J) -> None:
        """Drops what is left of a job, if anything is."""
        if job not in self.jobs:
            return
        self.jobs.remove(job)
        self._queue.remove(job)
        if not self._queue.has(job.urgency.priority):
            self._starvation.left(job.urgency.priority)
        batch = self.unfinished.get(job.urgency.priority_class)
        if batch and not self._present(batch):
            del self.unfinished[batch.priority_class]

    def plan(self, now: float) -> EncoderBatch[J] | None:
        """The batch to run next: a new one, or a paused one that nothing better is waiting on."""
        best = self.best_priority
        if best is None:
            return None
        starved = self._starvation.due(now)
        relief = None if starved == best else starved
        priority_class = PriorityClass.of(best if relief is None else relief)
        if priority_class not in self.unfinished:
            self.unfinished[priority_class] = self._fill(EncoderBatch(priority_class), relief)
        batch = self.unfinished[priority_class]
        batch.is_starvation_step = relief is not None
        return batch

    def record(self, batch: EncoderBatch[J], seconds: float, now: float) -> None:
        """Counts `seconds` of a batch's work. A long one, which takes many turns, reports each."""
        priorities = dict.fromkeys(job.urgency.priority for job in self._present(batch))
        if batch.is_starvation_step:
            self._starvation.served_starved(priorities, seconds)
        else:
            self._starvation.served(priorities, seconds, now)

    def commit(self, batch: EncoderBatch[J], seconds: float, now: float) -> list[J]:
        """Records a batch's last `seconds`. Removes and returns the jobs that it ends."""
        self.unfinished.pop(batch.priority_class, None)
        self.record(batch, seconds, now)
        jobs = self._present(batch)
        ended = [job for job in jobs if batch.spans[job].stop == len(job.lengths)]
        for job in ended:
            self.remove(job)
        return ended

    def _fill(self, batch: EncoderBatch[J], priority: float | None) -> EncoderBatch[J]:
        """Takes sequences in order, of the batch's class or only of `priority`, while they fit."""
        room = self._batch_tokens
        while (job := self._queue.peek(priority)) and (
            job.urgency.priority_class is batch.priority_class
        ):
            length = job.lengths[job.planned]
            if length > room and batch.spans:
                break
            room -= length
            first = batch.spans[job].start if job in batch.spans else job.planned
            job.planned += 1
            batch.spans[job] = range(first, job.planned)
            self._queue.charge(job, length)  # at once, so that tenants alternate within a batch
            if job.planned == len(job.lengths):
                self._queue.take(job)
        return batch

    def _present(self, batch: EncoderBatch[J]) -> list[J]:
        return [job for job in batch.spans if job in self.jobs]
