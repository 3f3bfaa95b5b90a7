"""Inside a model's replica: bodies in, replies out."""

import os
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from pydantic_core import PydanticSerializationError, to_json

from headway.engine.async_engine import AsyncEngine
from headway.engine.encoders.async_encoder import AsyncEncoder
from headway.engine.request_limits import MAX_LOGPROB_VALUES
from headway.exceptions import EngineError, InvalidRequest
from headway.hosting.donation import LiftableEncoder, LiftableEngine
from headway.hosting.process import settle_heap
from headway.hosting.resuming import ResumeRecord, resumable_chunks
from headway.hosting.semaphore import PrioritySemaphore
from headway.hosting.tokenizer_pool import TokenizerPool
from headway.protocols.body_types import BODY_TYPES
from headway.protocols.encoders import Encoding
from headway.protocols.parsing import Json, parse_body, parse_json
from headway.protocols.renderer import Reply, ReplyIdentity
from headway.protocols.routes import LANGUAGE, ROUTES
from headway.urgency import PriorityClass, Urgency, current_urgency


class ModelHost:
    def __init__(self, engine: AsyncEngine | AsyncEncoder, id: str) -> None:
        self._engine: Any = engine
        self._kind = engine.input_processor.kind if isinstance(engine, AsyncEncoder) else LANGUAGE
        self._id = id
        self._lanes = TokenizerPool()
        self._echo_gates = WeakValueDictionary[tuple[PriorityClass, str], PrioritySemaphore]()
        self.meter = engine.meter
        self.card = {
            "id": id,
            "kind": self._kind,
            "created": time.time(),
            "max_model_len": self._engine.input_processor.max_model_len,
            "description": self._engine.description,
        }
        if isinstance(engine, AsyncEngine):
            engine.input_processor.grammars.vocabulary()  # later, it would stall every stream
        settle_heap()

    async def answer(self, method: str, body: Json) -> Json:
        if body.get("stream"):
            raise InvalidRequest(f"to stream, call {method}.options(stream=True).remote", "stream")
        return await self._whole(*await self._prepare(method, body))

    async def respond(self, method: str, raw: bytes) -> tuple[bytes, int]:
        work, urgency = await self._prepare(method, raw)
        reply = await self._whole(work, urgency)
        return to_json(reply), work.truncated if isinstance(work, Encoding) else 0

    async def stream(
        self, method: str, body: Json | bytes, notes: list[ResumeRecord]
    ) -> AsyncGenerator[tuple[list[Json], ResumeRecord], None]:
        if method in ROUTES and not ROUTES[method].streams:
            raise InvalidRequest(f"{method} does not stream; call it without stream=True", "stream")
        work, urgency = await self._prepare(method, body)
        steps = resumable_chunks(work, LiftableEngine(self._engine), self._id, notes)
        with self._dying_with_engine():
            async with self._room_for(work, urgency), aclosing(steps):
                async for step in steps:
                    yield step

    async def _prepare(self, method: str, request: Json | bytes) -> tuple[Any, Urgency]:
        """The server, which sends JSON, has worked out the urgency already."""
        if method not in ROUTES or ROUTES[method].kind != self._kind:
            own = ", ".join(name for name, route in ROUTES.items() if route.kind == self._kind)
            raise InvalidRequest(f"the {self._kind} {self._id} has no {method}; use {own}", "model")
        raw = request if isinstance(request, bytes) else _as_json(request)
        body, urgency = parse_body(BODY_TYPES[method], parse_json(raw)), current_urgency()
        if raw is not request:
            urgency = body.urgency(urgency)
        prepare = partial(body.prepare, self._engine.input_processor, urgency)
        work = await self._lanes.run(prepare, urgency, size=len(raw), compiles=body.has_grammar)
        return work, urgency

    async def _whole(self, work: Reply | Encoding | Json, urgency: Urgency) -> Json:
        with self._dying_with_engine():
            if isinstance(work, Reply):
                async with self._room_for(work, urgency):
                    return await work.whole(
                        LiftableEngine(self._engine), ReplyIdentity.new(self._id)
                    )
            if isinstance(work, Encoding):
                return await work.whole(LiftableEncoder(self._engine), self._id)
        return work

    def _room_for(self, reply: Reply, urgency: Urgency) -> AbstractAsyncContextManager[None]:
        """A tenant's requests of one class hold no more prompt logprobs together than one may.

        The engine takes the shortest prompts first, so it could fill every reply and end none.
        """
        if not reply.prompt_logprob_values:
            return nullcontext()
        key = urgency.priority_class, urgency.tenant
        gate = self._echo_gates.setdefault(key, PrioritySemaphore(MAX_LOGPROB_VALUES))
        return gate.hold(urgency, reply.prompt_logprob_values)

    @contextmanager
    def _dying_with_engine(self) -> Iterator[None]:
        """A stopped engine has logged its bug. A new replica then takes over the requests."""
        try:
            yield
        except EngineError:
            if not self._engine.healthy:
                os._exit(1)
            raise


def _as_json(body: Json) -> bytes:
    try:
        return to_json(body)
    except PydanticSerializationError as error:
        raise InvalidRequest(f"the request's fields must be JSON values: {error}") from None
