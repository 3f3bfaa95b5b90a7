"""Inside a model's replica: turns request bodies into engine work, and its output into replies.

Any replica can continue a stream, from the resume records that the stream's reader has kept.
"""

import asyncio
import json
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

from headway.engine.async_engine import AsyncEngine, DeltaCollector
from headway.engine.encoders.async_encoder import AsyncEncoder
from headway.engine.input_processor import MAX_LOGPROB_VALUES, prompt_logprob_values
from headway.engine.messages import Delta, FinishReason, Request
from headway.exceptions import EngineError, InvalidRequest
from headway.hosting.process import freeze_heap
from headway.hosting.semaphore import PrioritySemaphore
from headway.hosting.tokenizer_pool import TokenizerPool
from headway.protocols.body_types import BODY_TYPES
from headway.protocols.dialects import dialect_at
from headway.protocols.encoders import EncoderWork, Outputs
from headway.protocols.parsing import parse_body, parse_json
from headway.protocols.renderer import ReplyIdentity, ReplyRenderer
from headway.protocols.routes import LANGUAGE, ROUTES
from headway.runtime.routing import PlainItem
from headway.runtime.scope import current_scope, new_stopwatch
from headway.urgency import PriorityClass, Urgency, current_urgency
from headway.validation.values import Json

_Start = tuple[tuple[str, str, int], tuple[int, ...]]
"""The reply's identity, and the seed of each request."""
_SavedDelta = tuple[int, int | None, str, int, FinishReason | None, str | None]
"""The request's position, then the token, text, cached tokens, finish reason and stop string.
The position stands for the request's id, which differs from one attempt to the next."""

ResumeRecord = tuple[_Start | None, tuple[_SavedDelta, ...]]
"""The deltas behind one item of a stream. Only the first record has a start. It holds built-in
values only, so that it needs no pickle of its own, and its reader imports no engine."""


class ModelHost:
    """Answers a model's routes with its engine. `method` is a key of `ROUTES`.

    The server sends a body as JSON bytes. A handle sends a dict, keyword fields, or both.
    """

    def __init__(self, engine: AsyncEngine | AsyncEncoder, id: str) -> None:
        self._engine: Any = engine
        self._kind = engine.input_processor.kind if isinstance(engine, AsyncEncoder) else LANGUAGE
        self._id = id
        self._tokenizer_pool = TokenizerPool()
        self._logprob_limits = WeakValueDictionary[tuple[PriorityClass, str], PrioritySemaphore]()
        self.meter = engine.meter
        self.card = {
            "id": id,
            "kind": self._kind,
            "created": time.time(),
            "max_model_len": self._engine.input_processor.max_model_len,
            "description": self._engine.description,
        }
        if isinstance(engine, AsyncEngine):
            # Building it on the first structured request would stall every stream.
            engine.input_processor.grammars.vocabulary()
        freeze_heap()

    async def respond_to_handle(self, method: str, body: Json | None, fields: Json) -> Json:
        if (body := _merged(body, fields)).get("stream"):
            raise InvalidRequest(f"to stream, call {method}.options(stream=True).remote", "stream")
        return await self._whole_reply(await self._prepare(method, body))

    async def respond(self, method: str, raw: bytes) -> tuple[bytes, int]:
        """For the server: the reply as JSON, and the number of inputs that were truncated."""
        work = await self._prepare(method, raw)
        num_truncated = len(work.inputs.truncated) if isinstance(work, EncoderWork) else 0
        return to_json(await self._whole_reply(work)), num_truncated

    async def stream(
        self,
        method: str,
        records: Sequence[ResumeRecord],
        as_events: bool,
        body: Json | bytes | None = None,
        /,
        **fields: Any,
    ) -> AsyncGenerator[PlainItem, None]:
        """The one generator between the engine and the wire. It continues after `records`.

        Each item is a step's chunks and their resume record. The chunks are a list of dicts, or
        with `as_events` the bytes of their server-sent events.
        """
        if method in ROUTES and not ROUTES[method].streams:
            raise InvalidRequest(f"{method} does not stream; call it without stream=True", "stream")
        request = body if isinstance(body, bytes) else _merged(body, fields)
        renderer: ReplyRenderer = await self._prepare(method, request)
        recorder = ResumeRecorder(renderer, self._id, records)
        if not recorder.requests:  # the last replica died after its last item
            return
        dialect = dialect_at(ROUTES[method].path)
        async with self._generate(recorder.requests) as outputs:
            while deltas := await outputs.get():
                recorder.add(deltas)
                if chunks := renderer.chunks(deltas):
                    payload = dialect.encode(chunks) if as_events else chunks
                    yield PlainItem((payload, recorder.take_record()))

    async def _prepare(self, method: str, request: Json | bytes) -> Any:
        if method not in ROUTES or ROUTES[method].kind != self._kind:
            own = ", ".join(name for name, route in ROUTES.items() if route.kind == self._kind)
            raise InvalidRequest(f"the {self._kind} {self._id} has no {method}; use {own}", "model")
        raw = request if isinstance(request, bytes) else _as_json(request)
        body, urgency = parse_body(BODY_TYPES[method], parse_json(raw)), current_urgency()
        if isinstance(request, dict):  # for bytes, the server has applied the body's priority
            urgency = body.urgency(urgency)
        prepare = partial(body.prepare, self._engine.input_processor, urgency)
        return await self._tokenizer_pool.run(
            prepare, urgency, size=len(raw), compiles=body.has_grammar
        )

    async def _whole_reply(self, work: ReplyRenderer | EncoderWork | Json) -> Json:
        if isinstance(work, ReplyRenderer):
            async with self._generate(work.requests) as outputs:
                work.start(ReplyIdentity.new(self._id))
                while deltas := await outputs.get():
                    work.collect(deltas)
            return work.whole()
        if isinstance(work, EncoderWork):
            with self._exit_if_engine_stops():
                return work.reply(await self._encode(work), self._id)
        return work

    @asynccontextmanager
    async def _generate(self, requests: Sequence[Request]) -> AsyncIterator[DeltaCollector]:
        """Submits one reply's requests, and aborts them if the block is left early.

        They inherit the priority of more urgent work that waits for the current call (a donation).
        """
        async with self._reserve_prompt_logprobs(requests):
            donate = partial(self._engine.donate, [request.id for request in requests])
            urgency = _follow_donations(donate, requests[0].urgency)
            timed = [replace(each, urgency=urgency, stopwatch=new_stopwatch()) for each in requests]
            with self._exit_if_engine_stops(), self._engine.submit(timed) as outputs:
                yield outputs

    def _reserve_prompt_logprobs(
        self, requests: Sequence[Request]
    ) -> AbstractAsyncContextManager[None]:
        """All of a tenant's replies in one class share the limit on one reply's prompt logprobs.

        The engine takes the shortest prompts first, so it could fill every reply and end none.
        """
        if not (count := prompt_logprob_values(requests)):
            return nullcontext()
        urgency = requests[0].urgency
        key = urgency.priority_class, urgency.tenant
        limit = self._logprob_limits.setdefault(key, PrioritySemaphore(MAX_LOGPROB_VALUES))
        return limit.hold(urgency, count)

    async def _encode(self, work: EncoderWork) -> Outputs:
        """A donation restarts the work, since an encoder keeps no state between batches."""
        soon, urgency = asyncio.get_running_loop().call_soon_threadsafe, work.urgency
        encoder: AsyncEncoder = self._engine
        running: asyncio.Timeout | None = None

        def restart(priority: float) -> None:
            if priority < urgency.priority and running and not running.expired():
                running.reschedule(0)

        while True:
            urgency = _follow_donations(lambda to: soon(restart, to), urgency)
            running = attempt = asyncio.timeout(None)
            try:
                async with attempt:
                    return await encoder.encode(work.inputs, urgency, new_stopwatch())
            except TimeoutError:
                if not attempt.expired():
                    raise
            finally:
                running = None

    @contextmanager
    def _exit_if_engine_stops(self) -> Iterator[None]:
        """A stopped engine has logged its bug. Ending the process moves its requests to another."""
        try:
            yield
        except EngineError:
            if not self._engine.healthy:
                os._exit(1)
            raise


class ResumeRecorder:
    """Starts a renderer where a stream's records end, and writes the records that follow."""

    def __init__(self, renderer: ReplyRenderer, model: str, past: Sequence[ResumeRecord]) -> None:
        self.requests = renderer.requests
        """What is left for the engine to generate."""
        self._positions = {request.id: n for n, request in enumerate(renderer.requests)}
        self._deltas: list[_SavedDelta] = []
        self._start: _Start | None = None
        if past and (start := past[0][0]):
            self._replay(renderer, start, [delta for _, deltas in past for delta in deltas])
        else:
            renderer.start(identity := ReplyIdentity.new(model))
            seeds = tuple(request.sampling.seed for request in renderer.requests)
            self._start = (identity.model, identity.id, identity.created), seeds

    def add(self, deltas: Sequence[Delta]) -> None:
        for d in deltas:
            position = self._positions[d.request_id]
            self._deltas.append(
                (position, d.token, d.text, d.cached_tokens, d.finish_reason, d.stop_string)
            )

    def take_record(self) -> ResumeRecord:
        record = self._start, tuple(self._deltas)
        self._start, self._deltas = None, []
        return record

    def _replay(self, renderer: ReplyRenderer, start: _Start, saved: list[_SavedDelta]) -> None:
        (identity, seeds), requests = start, renderer.requests
        deltas = []
        outputs: dict[int, list[int]] = {n: [] for n in range(len(requests))}  # of the unfinished
        for n, token, text, cached, reason, stop in saved:
            delta = Delta(requests[n].id, token, text, cached_tokens=cached)
            delta.finish_reason, delta.stop_string = reason, stop
            deltas.append(delta)
            if reason:
                del outputs[n]
            elif token is not None:
                outputs[n].append(token)
        renderer.start(ReplyIdentity(*identity))
        renderer.chunks(deltas)  # restores its offsets and usage; the reader has these chunks
        self.requests = [
            replace(
                requests[n], sampling=replace(requests[n].sampling, seed=seeds[n]), output=output
            )
            for n, output in outputs.items()
        ]


def _follow_donations(callback: Callable[[float], object], urgency: Urgency) -> Urgency:
    """Passes the current call's later donations to `callback`, and applies the earlier ones."""
    scope = current_scope.get()
    assert scope, "a model is called only as a replica"
    scope.when_donated = callback
    donated = scope.donated_priority
    return replace(urgency, priority=donated) if donated < urgency.priority else urgency


def _merged(body: Json | None, fields: Json) -> Json:
    if not isinstance(body, Mapping | None):
        raise InvalidRequest(f"give the request's fields as keywords or a dict; got {body!r:.60}")
    return {**(body or {}), **fields}


def _as_json(body: Json) -> bytes:
    with suppress(PydanticSerializationError):
        return to_json(body)
    try:  # the standard library is slower, but escapes a lone surrogate for `parse_json` to replace
        return json.dumps(body, default=to_jsonable_python).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"the request's fields must be JSON values: {error}") from None
