"""`LLM.engine`: the engine, a step at a time."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count

from headway.engine.input_processor import InputProcessor
from headway.engine.messages import Delta
from headway.engine.params import SamplingParams
from headway.exceptions import InvalidRequest
from headway.llm.driver import Driver
from headway.llm.outputs import OutputBuilder, RequestOutput
from headway.scheduling.tokens import sequence
from headway.urgency import Priority, current_urgency


class Engine:
    """Every request is in exactly one of `waiting`, `running` and `finished`.

    Each is a copy, from ids to the live requests, of which only `.status` is public. A request with
    `n` above 1 takes a slot for each choice: the first stands under its id, and the others under
    "id/1" and up.
    """

    def __init__(self, input_processor: InputProcessor, driver: Driver) -> None:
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
        choices = self._input_processor.requests(
            prompt, params or SamplingParams(max_tokens=None), urgency
        )
        request_id = str(next(self._ids))
        choices = [
            replace(choice, id=f"{request_id}/{index}" if index else request_id)
            for index, choice in enumerate(choices)
        ]
        builder = OutputBuilder(request_id, prompt, choices, self._input_processor.tokenizer)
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
