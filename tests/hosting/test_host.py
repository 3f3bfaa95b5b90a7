import asyncio
from contextlib import aclosing, closing

import pytest

from headway.engine.async_engine import AsyncEngine
from headway.engine.loading import load
from headway.engine.options import EngineOptions
from headway.exceptions import DeadlineExceeded
from headway.hosting import host
from headway.urgency import urgency

SCORE = {"prompt": [5] * 30, "echo": True, "logprobs": 1, "max_tokens": 0}


def test_a_tenants_prompt_logprobs_wait_for_room_and_hold_up_nobody_else(tiny_model, monkeypatch):
    monkeypatch.setattr(host, "MAX_LOGPROB_VALUES", 100)
    monkeypatch.setattr(host, "settle_heap", lambda: None)
    monkeypatch.setattr(host, "LiftableEngine", lambda engine: engine)  # it needs a replica

    async def scenario(model):
        async with aclosing(model.stream("completions", SCORE, [])) as unfinished:
            await anext(unfinished)
            waiting = asyncio.create_task(model.answer("completions", SCORE))
            for other in ({"tenant": "other"}, {"priority": "bulk"}):
                with urgency(**other):
                    await model.answer("completions", SCORE)
            await model.answer("completions", {"prompt": "Hello"})
            with urgency(timeout=0.01), pytest.raises(DeadlineExceeded):
                await model.answer("completions", SCORE)
            assert not waiting.done()
        assert len((await waiting)["choices"][0]["logprobs"]["tokens"]) == 30

    with closing(AsyncEngine(load(tiny_model, EngineOptions()))) as engine:
        asyncio.run(scenario(host.ModelHost(engine, "model")))
