"""`ModelHost` in this process: resuming, grouped deltas, and the limit on prompt logprobs."""

import asyncio
from contextlib import aclosing, closing
from types import SimpleNamespace

import pytest

from headway.engine.async_engine import AsyncEngine, DeltaCollector
from headway.engine.loading import load
from headway.engine.messages import Delta
from headway.engine.options import EngineOptions
from headway.exceptions import DeadlineExceeded, EngineError
from headway.hosting import host
from headway.protocols.renderer import ReplyIdentity
from headway.runtime.scope import TaskScope, current_scope
from headway.urgency import urgency

HELLO = [{"role": "user", "content": "Hello"}]
SYSTEM = "Answer at length, and with care. " * 4
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "additionalProperties": False}
TOOL = {"function": {"name": "f", "parameters": {"properties": {"a": {"type": "boolean"}}}}}
CHOICES = {"max_tokens": 5, "n": 2, "temperature": 1, "stream_options": {"include_usage": True}}
RESPONSE = {"instructions": SYSTEM, "input": "Hello", "max_output_tokens": 4, "stream": True}
MESSAGE = {"system": SYSTEM, "messages": HELLO, "max_tokens": 4, "stream": True}
CHAT_CALL = {"tools": [TOOL], "tool_choice": TOOL, "max_tokens": 99, "n": 1}
RESPONSE_CALL = {
    "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
    "tool_choice": {"type": "function", "name": "f"},
    "max_output_tokens": 200,
}
MESSAGE_CALL = {
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "f"},
    "max_tokens": 200,
}
ECHO = {"prompt": ["Hello", "High tide"], "logprobs": 1, "echo": True, "stop": "ee"}
SCORE = {"prompt": [5] * 30, "echo": True, "logprobs": 1, "max_tokens": 0}

each_request = pytest.mark.parametrize(
    ("method", "body"),
    [
        ("chat", CHOICES | {"messages": HELLO, "logprobs": True}),
        ("chat", CHOICES | {"messages": HELLO} | CHAT_CALL),
        ("completions", CHOICES | ECHO),
        ("completions", CHOICES | {"prompt": "Hello", "guided_regex": "[a-m][0-9]{3}"}),
        ("responses", RESPONSE),
        ("responses", RESPONSE | RESPONSE_CALL),
        ("messages", MESSAGE),
        ("messages", MESSAGE | MESSAGE_CALL),
    ],
)


@pytest.fixture(scope="module")
def model(tiny_model):
    with closing(AsyncEngine(load(tiny_model, EngineOptions()))) as engine:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(host, "freeze_heap", lambda: None)
            model = host.ModelHost(engine, "model")
        yield model


def in_a_call(scenario):
    async def main():
        current_scope.set(TaskScope())
        return await scenario

    return asyncio.run(main())


@pytest.fixture
def group_deltas(monkeypatch):
    """Sets how many deltas the host reads at a time."""
    get = DeltaCollector.get

    def group(size):
        async def get_some(self):
            waiting = vars(self).setdefault("waiting", [])
            while len(waiting) < size and (deltas := await get(self)):
                waiting += deltas
            self.waiting = waiting[size:]
            return waiting[:size]

        monkeypatch.setattr(DeltaCollector, "get", get_some)

    return group


def steps_of(model, method, body, records=()):
    async def read():
        return [step async for step in model.stream(method, records, False, body)]

    return in_a_call(read())


def by_choice(steps):
    """Choices may interleave in any order. Each one's chunks, and all other events, may not."""
    chunks = [chunk for chunks, _ in steps for chunk in chunks]
    return sorted(chunks, key=lambda chunk: [each["index"] for each in chunk.get("choices", ())])


@each_request
def test_an_unseeded_stream_resumes_alike_from_every_step(model, group_deltas, method, body):
    group_deltas(1)
    for _ in range(2):  # the second has cached tokens to report
        whole = steps_of(model, method, body)
    for cut in range(1, len(whole) + 1):
        rest = steps_of(model, method, body, [record for _, record in whole[:cut]])
        assert by_choice(whole[:cut] + rest) == by_choice(whole)


@each_request
def test_a_step_may_give_several_tokens_of_a_request(
    model, group_deltas, monkeypatch, method, body
):
    monkeypatch.setattr(ReplyIdentity, "new", lambda model: ReplyIdentity(model, "id", 0))
    body = body | {"seed": 3}
    group_deltas(1)
    for _ in range(2):
        singly = steps_of(model, method, body)
    group_deltas(3)
    grouped = steps_of(model, method, body)
    assert len(grouped) < len(singly)
    assert by_choice(grouped) == by_choice(singly)
    rest = steps_of(model, method, body, [grouped[0][1]])
    assert by_choice(grouped[:1] + rest) == by_choice(singly)


def test_deltas_that_came_before_an_error_are_read_first():
    async def scenario():
        collector = DeltaCollector([SimpleNamespace(id="a"), SimpleNamespace(id="b")])
        for delta in (Delta("a", 1), Delta("b", error=EngineError("no")), Delta("a", 2)):
            collector.put(delta)
        assert await collector.get() == [Delta("a", 1)]
        with pytest.raises(EngineError, match="no"):
            await collector.get()

    asyncio.run(scenario())


def test_a_tenants_prompt_logprobs_wait_for_room_and_hold_up_nobody_else(model, monkeypatch):
    monkeypatch.setattr(host, "MAX_LOGPROB_VALUES", 100)

    async def scenario():
        async with aclosing(model.stream("completions", [], False, SCORE)) as unfinished:
            await anext(unfinished)
            waiting = asyncio.create_task(model.respond_to_handle("completions", SCORE, {}))
            for other in ({"tenant": "other"}, {"priority": "bulk"}):
                with urgency(**other):
                    await model.respond_to_handle("completions", SCORE, {})
            await model.respond_to_handle("completions", {"prompt": "Hello"}, {})
            with urgency(timeout=0.01), pytest.raises(DeadlineExceeded):
                await model.respond_to_handle("completions", SCORE, {})
            assert not waiting.done()
        assert len((await waiting)["choices"][0]["logprobs"]["tokens"]) == 30

    in_a_call(scenario())
