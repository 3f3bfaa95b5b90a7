import asyncio
from contextlib import closing

import pytest

from headway.engine.async_engine import AsyncEngine
from headway.engine.loading import load
from headway.engine.options import EngineOptions
from headway.hosting.resuming import resumable_chunks
from headway.protocols.body_types import BODY_TYPES
from headway.urgency import Urgency

HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"function": {"name": "f", "parameters": {"properties": {"a": {"type": "boolean"}}}}}
ASKS = [
    ("chat", {"messages": HELLO, "logprobs": True}),
    ("chat", {"messages": HELLO, "tools": [TOOL], "tool_choice": TOOL, "max_tokens": 99, "n": 1}),
    ("completions", {"prompt": ["Hello", "High tide"], "logprobs": 1, "echo": True, "stop": "ee"}),
    ("completions", {"prompt": "Hello", "guided_regex": "[a-m][0-9]{3}"}),
]


class StepByStep:
    """Gives one delta at a time, so that a stream can be cut anywhere."""

    def __init__(self, engine):
        self.engine = engine

    async def generate(self, requests):
        async for deltas in self.engine.generate(requests):
            for delta in deltas:
                yield [delta]


@pytest.mark.parametrize(("method", "ask"), ASKS)
def test_an_unseeded_stream_goes_on_alike_from_every_step(tiny_model, method, ask):
    fields = {"max_tokens": 5, "n": 2, "temperature": 1, "stream_options": {"include_usage": True}}
    body = BODY_TYPES[method].model_validate(fields | ask)

    async def steps(engine, notes):
        generation = body.prepare(engine.input_processor, Urgency())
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
