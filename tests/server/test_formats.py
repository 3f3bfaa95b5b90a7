"""What Responses and Messages get from the one path: urgency, errors, jobs and an upstream."""

import anthropic
import openai
import pytest
from openai.types.responses import ResponseFailedEvent

from headway.exceptions import Overloaded
from headway.protocols.dialects import ANTHROPIC
from headway.protocols.openai.errors import ErrorReply
from tests.jobs.batches import outcome, submit
from tests.server.process import serving, serving_all
from tests.server.test_messages import connect
from tests.server.test_slots import CONTEXT, holding_the_slot
from tests.server.wire import named_events_of, reply_of
from tests.tiny import write_checkpoint

SYSTEM = "Answer at length, and with care. " * 4
ASKS = {
    "responses": {"instructions": SYSTEM, "input": "Hello", "max_output_tokens": 4},
    "messages": {
        "system": SYSTEM,
        "messages": [{"role": "user", "content": "Hello"}],
        "max_tokens": 4,
    },
}

each_format = pytest.mark.parametrize("method", ASKS)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """It has one slot."""
    model = write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=CONTEXT)
    with serving(model, "--max-num-seqs=1", "--starvation-seconds=1e6") as server:
        yield server


@pytest.fixture(scope="module")
def front(engine):
    with serving_all(f"--upstream={engine.url}/v1") as server:
        yield server


def post(server, method, headers=None, **fields):
    return server.http.post(f"/v1/{method}", json=ASKS[method] | fields, headers=headers)


@each_format
def test_only_an_urgent_request_takes_the_slot(engine, method):
    with holding_the_slot(engine):
        for stream in (False, True):
            assert post(engine, method, {"X-Timeout": "0.05"}, stream=stream).status_code == 504
        assert reply_of(post(engine, method, {"X-Priority": "interactive"}))
        assert reply_of(post(engine, method, priority=-1))
        assert reply_of(post(engine, method, service_tier="priority"))


def test_the_clients_raise_an_error_that_ends_a_stream(engine):
    endless = {
        "model": "model",
        "stream": True,
        "extra_body": {"ignore_eos": True},
        "extra_headers": {"X-Timeout": "2"},
    }
    with connect(engine) as client:
        stream = client.messages.create(**ASKS["messages"] | {"max_tokens": CONTEXT}, **endless)
        with pytest.raises(anthropic.APIStatusError, match="timeout_error"):
            list(stream)
    stream = engine.openai.responses.create(input="Hello", **endless)
    with pytest.raises(openai.APIError, match="deadline"):
        list(stream)

    fields = {"max_output_tokens": None, "ignore_eos": True, "stream": True}
    events = named_events_of(post(engine, "responses", {"X-Timeout": "2"}, **fields))
    created, *_, error, failed = events
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (error["type"], error["code"]) == ("error", "deadline_exceeded")
    response = ResponseFailedEvent.model_validate(failed, strict=True).response
    assert (response.id, response.status) == (created["response"]["id"], "failed")
    assert response.error.message == error["message"]


def test_a_shed_request_is_a_rate_limit_error_in_anthropics_shape():
    assert ANTHROPIC.error(ErrorReply.of(Overloaded("full")))["error"]["type"] == "rate_limit_error"


@each_format
def test_an_upstream_answers(front, engine, method):
    key = "output" if method == "responses" else "content"
    own, passed = (reply_of(post(each, method, temperature=0)) for each in (engine, front))
    assert str(own[key]).replace(own["id"][-24:], passed["id"][-24:]) == str(passed[key])
    own, passed = (post(each, method, temperature=0, stream=True) for each in (engine, front))
    assert [e.get("delta") for e in named_events_of(own)] == [
        e.get("delta") for e in named_events_of(passed)
    ]
    assert post(front, method, top_p=2).json() == post(engine, method, top_p=2).json()


@each_format
def test_a_job_answers_and_counts_every_token(engine, method):
    url = f"/v1/{method}"
    requests = [{"custom_id": id, "url": url, "body": ASKS[method]} for id in "ab"]
    batch, output, errors = outcome(engine, submit(engine, requests, url))
    count = reply_of(engine.http.post("/v1/messages/count_tokens", json=ASKS["messages"]))
    assert (len(output), errors) == (2, [])
    assert batch.usage.input_tokens == 2 * count["input_tokens"]
    assert batch.usage.input_tokens_details.cached_tokens > 0
