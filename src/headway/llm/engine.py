"""`LLM.engine`, the engine a step at a time, and the driver that it shares with `LLM`."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count

from headway.engine.core import EngineCore
from headway.engine.input_processor import InputProcessor
from headway.engine.messages import Delta, Request
from headway.engine.params import SamplingParams
from headway.exceptions import InvalidRequest
from headway.llm.outputs import OutputBuilder, RequestOutput
from headway.runtime.interrupts import Uninterrupted
from headway.scheduling.tokens import sequence
from headway.urgency import Priority, current_urgency


class EngineDriver:
    """Steps one engine for any number of threads, with no thread of its own.

    A caller that is waiting for output runs the next step, and delivers the other callers' deltas.
    So an urgent call from one thread cuts into a bulk call from another.
    """

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._queues: dict[str, deque[Delta]] = {}  # by request, while its deltas are wanted
        self._changed = threading.Condition()
        self._busy = False  # a thread is using the core
        self._queued = 0  # threads waiting in `exclusive`, who go before further steps

    def route(self, request_ids: Iterable[str], queue: deque[Delta]) -> None:
        self._queues.update(dict.fromkeys(request_ids, queue))

    def run(self, requests: Sequence[Request]) -> Generator[Delta, None, None]:
        """Yields the requests' deltas, and raises an error in one. Leaving aborts the rest."""
        queue, unfinished = deque[Delta](), {request.id for request in requests}
        try:
            with Uninterrupted():
                self.route(unfinished, queue)
                self._core.inbox.submit(requests)
            while unfinished:
                self.step(unless=lambda: bool(queue))
                while queue:
                    delta = queue.popleft()
                    if delta.is_last:
                        unfinished.remove(delta.request_id)
                    if delta.error:
                        raise delta.error
                    yield delta
        finally:
            with Uninterrupted():
                self._core.inbox.cancel(unfinished)
                for request_id in unfinished:
                    self._queues.pop(request_id, None)

    def step(self, *, unless: Callable[[], bool] = lambda: False) -> None:
        """Runs a step as soon as the core is free, or returns as soon as `unless` holds."""
        with ExitStack() as stack:
            with self._changed:
                self._changed.wait_for(lambda: unless() or not (self._busy or self._queued))
                if unless():
                    return
                self._claim(stack)
            for delta in self._core.step():
                find = self._queues.pop if delta.is_last else self._queues.get
                if (queue := find(delta.request_id, None)) is not None:
                    queue.append(delta)

    @contextmanager
    def exclusive(self) -> Iterator[EngineCore]:
        """The core, between steps, once it has read all of its inbox."""
        with ExitStack() as stack:
            stack.enter_context(Uninterrupted())
            with self._changed:
                self._queued += 1
                self._changed.wait_for(lambda: not self._busy)
                self._queued -= 1
                self._claim(stack)
            while self._core.inbox:
                self._core.read_inbox()
            yield self._core

    def _claim(self, stack: ExitStack) -> None:
        stack.enter_context(Uninterrupted())
        stack.callback(self._release)
        self._busy = True

    def _release(self) -> None:
        with self._changed:
            self._busy = False
            self._changed.notify_all()


class Engine:
    """Every request is in exactly one of `waiting`, `running` and `finished`.

    Each is a copy, from ids to the live requests, of which only `.status` is public. A request with
    `n` above 1 takes a slot for each choice: the first stands under its id, and the others under
    "id/1" and up.
    """

    def __init__(self, input_processor: InputProcessor, driver: EngineDriver) -> None:
        self._input_processor = input_processor
        self._driver = driver
        self._ids = count()
        self._deltas = deque[Delta]()
        self._builders: dict[str, OutputBuilder] = {}  # by choice, until the request has ended

    @property
    def waiting(self) -> Mapping[str, sequence.Sequence]:
        with self._driver.exclusive() as core:
            return dict(core.scheduler.waiting)

    @property
    def running(self) -> Mapping[str, sequence.Sequence]:
        with self._driver.exclusive() as core:
            return dict(core.scheduler.running)

    @property
    def finished(self) -> Mapping[str, sequence.Sequence]:
        """The latest few thousand."""
        with self._driver.exclusive() as core:
            return dict(core.scheduler.finished)

    def add_request(
        self,
        prompt: str | Sequence[int],
        params: SamplingParams | None = None,
        *,
        priority: Priority | None = None,
        timeout: float | None = None,
        tenant: str | None = None,
    ) -> str:
        """Queues a prompt and returns its id. It takes a slot at once if one is free.

        Raises `InvalidRequest`, and then nothing is queued.
        """
        if not isinstance(params, SamplingParams | None):
            raise InvalidRequest(
                f"params must be SamplingParams; got {params!r:.60}. The engine chooses the id: "
                "write id = engine.add_request(prompt, params)",
                "params",
            )
        urgency = current_urgency().override(priority, timeout=timeout, tenant=tenant)
        params = params or SamplingParams(max_tokens=None)
        choices = self._input_processor.requests(prompt, params, urgency)
        request_id = str(next(self._ids))
        choices = [
            replace(choice, id=f"{request_id}/{index}" if index else request_id)
            for index, choice in enumerate(choices)
        ]
        builder = OutputBuilder(prompt, choices, self._input_processor.tokenizer)
        with self._driver.exclusive() as core:
            ids = [choice.id for choice in choices]
            self._builders.update(dict.fromkeys(ids, builder))
            self._driver.route(ids, self._deltas)
            core.add(choices)
        return request_id

    def abort_request(self, request_id: str) -> None:
        """Frees a request's slot now. The next `step` gives its last output.

        An id that is unknown or has ended is ignored.
        """
        if builder := self._builders.get(request_id):
            with self._driver.exclusive() as core:
                core.abort(choice.id for choice in builder.requests)

    def has_unfinished_requests(self) -> bool:
        """Whether `step` still has something to return."""
        return bool(self._builders)

    def step(self) -> list[RequestOutput]:
        """Runs one step. Returns everything so far for each request that it moved on or ended."""
        self._driver.step()
        moved: dict[OutputBuilder, None] = {}
        while self._deltas:
            delta = self._deltas.popleft()
            builder = self._builders[delta.request_id]
            builder.add(delta)
            moved[builder] = None
            if builder.output.finished:
                for choice in builder.requests:
                    del self._builders[choice.id]
        return [builder.snapshot() for builder in moved]
