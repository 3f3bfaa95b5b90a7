import asyncio
from contextlib import closing

import pytest

from headway.hosting.resuming import resumable_chunks
from headway.llm.async_engine import AsyncEngine
from headway.llm.loading import load
from headway.llm.options import EngineOptions
from headway.protocols.body_types import BODY_TYPES
from headway.urgency import Urgency

ASKS = {
    "chat": {"messages": [{"role": "user", "content": "Hello"}], "logprobs": True},
    "completions": {"prompt": ["Hello", "High tide"], "logprobs": 1, "echo": True, "stop": "ee"},
}


class StepByStep:
    """Gives one delta at a time, so that a stream can be cut anywhere."""

    def __init__(self, engine):
        self.engine = engine

    async def generate(self, requests):
        async for deltas in self.engine.generate(requests):
            for delta in deltas:
                yield [delta]


@pytest.mark.parametrize("method", ASKS)
def test_an_unseeded_stream_goes_on_alike_from_every_step(tiny_model, method):
    fields = {"max_tokens": 5, "n": 2, "temperature": 1, "stream_options": {"include_usage": True}}
    body = BODY_TYPES[method].model_validate(ASKS[method] | fields)

    async def steps(engine, notes):
        generation = body.prepare(engine.frontend, Urgency())
        return [step async for step in resumable_chunks(generation, StepByStep(engine), "m", notes)]

    def by_choice(steps):
        chunks = [chunk for chunks, _ in steps for chunk in chunks]
        return sorted(chunks, key=lambda chunk: [choice["index"] for choice in chunk["choices"]])

    async def main(engine):
        whole = await steps(engine, [])
        for cut in range(1, len(whole) + 1):
            rest = await steps(engine, [note for _, note in whole[:cut]])
            assert by_choice(whole[:cut] + rest) == by_choice(whole)

    with closing(AsyncEngine(load(tiny_model, EngineOptions()))) as engine:
        asyncio.run(main(engine))
