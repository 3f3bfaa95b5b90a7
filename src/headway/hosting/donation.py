"""Passes a priority that is donated to a call on to that call's work in an engine, and
counts that work's waits as the call's."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from headway.engine.async_engine import AsyncEngine
from headway.engine.encoders.async_encoder import AsyncEncoder
from headway.engine.encoders.input_processor import EncoderInputProcessor, EncoderInputs
from headway.engine.messages import Delta, Request
from headway.protocols.encoders import Outputs
from headway.runtime.scope import current_scope, new_stopwatch
from headway.urgency import Urgency


def _when_lifted(callback: Callable[[float], object], urgency: Urgency) -> Urgency:
    """Returns the urgency with what has been donated so far."""
    scope = current_scope.get()
    assert scope, "a model is called only as a replica"
    scope.when_donated = callback
    return replace(urgency, priority=scope.lifted) if scope.lifted < urgency.priority else urgency


@dataclass(frozen=True)
class LiftableEngine:
    engine: AsyncEngine

    def generate(self, requests: Sequence[Request]) -> AsyncGenerator[list[Delta], None]:
        lift = partial(self.engine.lift, [request.id for request in requests])
        urgency = _when_lifted(lift, requests[0].urgency)
        return self.engine.generate(
            [replace(each, urgency=urgency, stopwatch=new_stopwatch()) for each in requests]
        )


@dataclass(frozen=True)
class LiftableEncoder:
    encoder: AsyncEncoder

    @property
    def input_processor(self) -> EncoderInputProcessor:
        return self.encoder.input_processor

    async def encode(self, inputs: EncoderInputs, urgency: Urgency) -> Outputs:
        """Lifted work starts again, since an encoder keeps nothing between batches."""
        events = asyncio.get_running_loop()
        working: asyncio.Timeout | None = None

        def interrupt(priority: float) -> None:
            if priority < urgency.priority and working and not working.expired():
                working.reschedule(0)

        while True:
            urgency = _when_lifted(lambda to: events.call_soon_threadsafe(interrupt, to), urgency)
            working = attempt = asyncio.timeout(None)
            try:
                async with attempt:
                    return await self.encoder.encode(inputs, urgency, new_stopwatch())
            except TimeoutError:
                if not attempt.expired():
                    raise
            finally:
                working = None
