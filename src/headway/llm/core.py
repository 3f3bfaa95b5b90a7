"""The engine's step: plan, run, apply."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from headway.backends.interface import Backend, Batch, Pass, Pause, Result
from headway.checkpoints import Tokenizer
from headway.exceptions import DeadlineExceeded, HeadwayError
from headway.llm.generation import Generation
from headway.llm.inbox import Inbox
from headway.llm.messages import Delta, Request
from headway.scheduling.scheduler import TokenScheduler
from headway.scheduling.sequence import Sequence, Status
from headway.scheduling.steps import Chunk, Step


@dataclass(slots=True)
class _Flight:
    """A step that the backend has begun."""

    work: Pass
    chunks: list[Chunk]  # those whose rows the pass still has
    seconds: float = 0.0


class EngineCore:
    """Runs requests on a backend, a step at a time.

    Any thread may use `inbox`, even during a step. The rest is for one thread at a time.
    """

    def __init__(
        self, backend: Backend, scheduler: TokenScheduler, tokenizer: Tokenizer, inbox: Inbox
    ) -> None:
        self.scheduler = scheduler
        self.inbox = inbox
        self._backend = backend
        self._tokenizer = tokenizer
        self._generations: dict[str, Generation] = {}
        self._flights: dict[Step, _Flight] = {}
        self._deltas: list[Delta] = []  # for the next `step` to return

    @property
    def has_work(self) -> bool:
        return bool(self._generations or self._deltas or self.inbox)

    def add(self, requests: Iterable[Request]) -> None:
        """Queues requests, which start at once if there is room."""
        now = time.monotonic()
        for request in requests:
            generation = Generation(request, self._tokenizer)
            try:
                self.scheduler.add(generation.sequence, now)
                self._generations[request.id] = generation
            except HeadwayError as error:
                self._deltas.append(Delta(request.id, error=error))
        self.scheduler.refill()

    def abort(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            if generation := self._generations.pop(request_id, None):
                self._deltas.append(generation.abort())
                self.scheduler.finish(generation.sequence, Status.ABORTED)
        self.scheduler.refill()

    def step(self) -> list[Delta]:
        """Runs one step, or as much of it as comes before better work arrives."""
        self.read_inbox()
        now = time.monotonic()
        for sequence in self.scheduler.expire(now):
            self._report(sequence, DeadlineExceeded("the deadline passed before the reply ended"))
        if step := self.scheduler.plan(now):
            self._take_turn(step)
        if self._flights:
            unfinished = self.scheduler.unfinished_steps
            self._flights = {s: self._flights[s] for s in unfinished if s in self._flights}
        deltas, self._deltas = self._deltas, []
        return deltas

    def read_inbox(self) -> None:
        requests, cancelled = self.inbox.take(self.scheduler.best_class)
        if cancelled:
            self.abort(cancelled)
        if requests:
            self.add(requests)
        while self.inbox.lifted:
            self._lift(*self.inbox.lifted.popleft())

    def _lift(self, request_id: str, priority: float) -> None:
        """The request starts again from its tokens so far, most of which the prefix cache has."""
        generation = self._generations.get(request_id)
        if generation and priority < generation.request.urgency.priority:
            request, sequence = generation.request, generation.sequence
            output = sequence.tokens[sequence.prompt_len :]
            self.scheduler.finish(sequence, Status.ABORTED)
            urgency = replace(request.urgency, priority=priority)
            self.add([replace(request, urgency=urgency, output=output)])

    def _take_turn(self, step: Step) -> None:
        turn = self.inbox.turn
        if not turn.take(min([chunk.sequence.urgency.priority for chunk in step.chunks])):
            return
        try:
            flight = self._flight(step)
            results = self._run(step, flight)
        finally:
            turn.release()
        if results is not None:
            self._apply(step, flight, results)

    def _flight(self, step: Step) -> _Flight:
        flight = self._flights.pop(step, None)
        if flight is None:
            return _Flight(self._backend.begin(self._batch(step.chunks)), step.chunks)
        if len(step.chunks) < len(flight.chunks):
            kept = set(step.chunks)
            flight.work.keep([index for index, c in enumerate(flight.chunks) if c in kept])
            flight.chunks = step.chunks
        return flight

    def _run(self, step: Step, flight: _Flight) -> list[Result] | None:
        """Returns None if the step paused."""
        started = time.perf_counter()
        pause = None if step.is_relief else Pause(self.inbox.pause_word, step.priority_class)
        results = flight.work.results() if flight.work.advance(pause) else None
        flight.seconds += time.perf_counter() - started
        if results is None:
            self._flights[step] = flight
        return results

    def _apply(self, step: Step, flight: _Flight, results: list[Result]) -> None:
        self.scheduler.commit(step, flight.seconds, time.monotonic())
        for chunk, result in zip(step.chunks, results, strict=True):
            sequence = chunk.sequence
            if delta := self._generations[sequence.id].take(chunk, result):
                self._deltas.append(delta)
                if delta.is_last:
                    del self._generations[sequence.id]
                    status = Status.FAILED if delta.error else Status.COMPLETED
                    self.scheduler.finish(sequence, status)
        self.scheduler.refill()

    def _batch(self, chunks: list[Chunk]) -> Batch:
        tokens: list[int] = []
        pages = np.zeros((len(chunks), max(len(c.sequence.pages) for c in chunks)), np.int32)
        draws, scorings = [], []
        for index, chunk in enumerate(chunks):
            sequence, start, rows = chunk
            tokens += sequence.tokens[start : start + rows]
            pages[index, : len(sequence.pages)] = sequence.pages
            generation = self._generations[sequence.id]
            draws.append(generation.draw(chunk))
            scorings.append(generation.scoring(chunk))
        return Batch(
            tokens=np.array(tokens, np.int32),
            starts=np.array([chunk.start for chunk in chunks], np.int32),
            counts=np.array([chunk.rows for chunk in chunks], np.int32),
            pages=pages,
            draws=draws,
            scorings=scorings,
        )

    def _report(self, failed: Sequence, error: HeadwayError) -> None:
        del self._generations[failed.id]
        self._deltas.append(Delta(failed.id, error=error))
