"""What clients see when the engine fails, which a scripted engine does on cue."""

import asyncio
from dataclasses import dataclass

import httpx
import pytest

from headway.checkpoints import Checkpoint
from headway.exceptions import DeadlineExceeded, EngineError
from headway.llm.frontend import Frontend
from headway.llm.messages import Delta
from headway.protocols.openai.models import ServedModel
from headway.server.app import create_app
from tests.server.wire import error_of, events_of


@dataclass
class FailingEngine:
    frontend: Frontend
    error: Exception
    tokens_first: int
    healthy: bool = False

    async def generate(self, requests):
        for _ in range(self.tokens_first):
            yield [Delta(requests[0].id, token=5, text="so\u2028far")]
        raise self.error


@pytest.fixture(scope="module")
def frontend(tiny_model):
    return Frontend(Checkpoint.open(str(tiny_model)), 2048)


def request(engine, method, path, **fields):
    async def send():
        app = create_app(ServedModel("model", engine))
        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            return await client.request(method, path, json={"prompt": "Hello", **fields})

    return asyncio.run(send())


def test_health_is_503_once_the_engine_has_died(frontend):
    engine = FailingEngine(frontend, EngineError("died"), 0)
    assert "stopped" in error_of(request(engine, "GET", "/health"), 503)["message"]


@pytest.mark.parametrize(("stream", "tokens_first"), [(False, 0), (False, 2), (True, 0)])
def test_an_error_before_any_reply_has_gone_out_gets_its_status(frontend, stream, tokens_first):
    engine = FailingEngine(frontend, EngineError("died"), tokens_first)
    error = error_of(request(engine, "POST", "/v1/completions", stream=stream), 500)
    assert (error["message"], error["code"]) == ("died", "engine_error")


def test_a_later_error_is_the_streams_last_event(frontend):
    engine = FailingEngine(frontend, DeadlineExceeded("too late"), 2)
    *chunks, last = events_of(request(engine, "POST", "/v1/completions", stream=True))

    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None, None]
    assert (last["error"]["message"], last["error"]["code"]) == ("too late", "deadline_exceeded")


def test_a_unicode_line_separator_does_not_split_an_event(frontend):
    engine = FailingEngine(frontend, EngineError("died"), 1)
    response = request(engine, "POST", "/v1/completions", stream=True)

    assert all(line.startswith("data: ") for line in response.iter_lines() if line)
    assert events_of(response)[0]["choices"][0]["text"] == "so\u2028far"


def test_a_bug_is_a_500_that_reveals_nothing(frontend):
    engine = FailingEngine(frontend, KeyError("secret"), 0)
    assert "secret" not in error_of(request(engine, "POST", "/v1/completions"), 500)["message"]
