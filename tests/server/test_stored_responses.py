"""Stored responses over HTTP: from a model, and from a second Headway as an upstream engine."""

import resource
from contextlib import contextmanager

import openai
import pytest
from openai.types.responses import ResponseItemList

from tests.jobs.batches import outcome, submit
from tests.server.process import serving, serving_all
from tests.server.test_responses import FUNCTION, HOTEL, PORT
from tests.server.wire import error_of, named_events_of, reply_of, strictly
from tests.tiny import write_checkpoint

PATH = "/v1/responses"
ASK = {"max_output_tokens": 6, "temperature": 0}
OTHER = {"Authorization": "Bearer other"}
KEYS = 'keys = [{key = "none", tenant = "ours"}, {key = "other", tenant = "theirs"}]'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stored")


@pytest.fixture(scope="module")
def server(folder):
    """It has one slot, and a context that takes minutes to fill."""
    model = write_checkpoint(folder / "model", max_position_embeddings=2**16)
    (folder / "keys.toml").write_text(KEYS)
    flags = f"--data-dir={folder / 'data'}", f"--keys={folder / 'keys.toml'}", "--max-num-seqs=1"
    with serving(model, *flags) as server:
        server.http.headers["Authorization"] = "Bearer none"
        yield server


def post(server, headers=None, **fields):
    return server.http.post(PATH, json={"input": "Hello", **ASK, **fields}, headers=headers)


def create(server, **fields):
    if not fields.get("stream"):
        return reply_of(post(server, **fields))
    first, *_, last = named_events_of(post(server, **fields))
    for name in ("id", "store", "previous_response_id"):
        assert first["response"][name] == last["response"][name]
    return last["response"]


def said(response):
    return response["usage"]["input_tokens"], [item["content"] for item in response["output"]]


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("priorities", [("normal", "normal"), ("bulk", "interactive")])
def test_a_chain_is_the_conversation_sent_whole(server, stream, priorities):
    history, previous = [], None
    for turn in range(3):
        text = f"{stream} {priorities} {turn}" * 4
        ask = {"stream": stream, "priority": priorities[turn % 2], "previous_response_id": previous}
        response = create(server, **ask, input=text, store=True)
        assert (response["store"], response["previous_response_id"]) == (True, previous)
        assert reply_of(server.http.get(f"{PATH}/{response['id']}")) == response
        assert response["usage"]["input_tokens_details"]["cached_tokens"] >= 32 * turn
        assert said(response) == said(create(server, input=[*history, user(text)]))
        history += [user(text), *response["output"]]
        previous = response["id"]


def test_an_agents_chain_has_its_thoughts_its_calls_and_screenshots_past_4_mib(thinking_server):
    screenshot = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * 5 * 2**20}
    tools = [HOTEL | {"tools": [FUNCTION, PORT]}]
    ask = {"tools": tools, "max_output_tokens": None, "thinking_token_budget": 4}
    history, previous, new = [], None, [user("Hello")]
    for kind, name in (("custom", "port"), ("function", "Stay"), ("custom", "port")):
        ask["tool_choice"] = {"type": kind, "name": name}
        chained = {"input": new, "previous_response_id": previous, "store": True, "stream": True}
        response = create(thinking_server, **ask, **chained)
        thought, call = response["output"]
        assert (thought["type"], call["namespace"]) == ("reasoning", "mcp__hotel")
        whole = create(thinking_server, **ask, input=history + new)
        assert response["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
        assert thought["content"] == whole["output"][0]["content"]
        history, previous = [*history, *new, thought, call], response["id"]
        result = {"type": f"{call['type']}_output", "call_id": call["call_id"]}
        new = [result | {"output": [screenshot]}]

    page = reply_of(thinking_server.http.get(f"{PATH}/{previous}/input_items?order=asc"))
    references = [{"id": item["id"]} for item in page["data"]]
    assert create(thinking_server, **ask, input=references)["usage"] == whole["usage"]


def test_instructions_are_not_inherited_and_a_turn_need_not_be_stored(server):
    first = create(server, instructions="Be brief", store=True)
    second = create(server, previous_response_id=first["id"])
    whole = [user("Hello"), *first["output"], user("Hello")]
    assert (said(second), second["store"]) == (said(create(server, input=whole)), False)
    assert "store: true" in error_of(server.http.get(f"{PATH}/{second['id']}"), 404)["message"]


def test_the_official_client_goes_on_from_the_last_event_and_lists_and_deletes(server):
    responses, ask = server.openai.responses, {"model": "model", "store": True, **ASK}
    with responses.create(**ask, input="One", stream=True) as events:
        first = next(event.response for event in events if event.type == "response.incomplete")
        second = responses.create(**ask, input="Two", previous_response_id=first.id)
    responses.delete(first.id)
    for gone in (responses.retrieve, responses.delete, responses.input_items.list):
        with pytest.raises(openai.NotFoundError):
            gone(first.id)

    assert responses.retrieve(second.id) == second
    items = list(responses.input_items.list(second.id, limit=2, order="asc"))
    assert [item.content[0].text for item in items] == ["One", first.output_text, "Two"]
    page = reply_of(server.http.get(f"{PATH}/{second.id}/input_items"))
    assert strictly(ResponseItemList, page).last_id == items[0].id
    assert responses.create(**ask, input="Three", previous_response_id=second.id).output


@pytest.mark.parametrize("priority", ["normal", "bulk"])
def test_a_reference_stands_for_its_item(server, priority):
    (item,) = create(server, store=True, priority=priority)["output"]
    whole = said(create(server, input=[user("Hello"), item, user("And?")]))
    for reference in ({"type": "item_reference", "id": item["id"]}, {"id": item["id"]}):
        assert said(create(server, input=[user("Hello"), reference, user("And?")])) == whole


def test_a_chain_goes_on_after_a_call_that_was_cut_short(server):
    parameters = {"properties": {"a": {"const": "b" * 500}}, "required": ["a"], "type": "object"}
    tool = {"type": "function", "name": "f", "parameters": parameters}
    ask = {"tools": [tool], "tool_choice": "required", "max_output_tokens": 100, "stream": True}
    first = create(server, **ask, store=True)
    assert (first["output"][0]["type"], first["status"]) == ("function_call", "incomplete")
    assert create(server, previous_response_id=first["id"])["output"]


def test_another_tenants_id_is_as_missing_as_one_that_was_never_stored(server):
    def errors(response):
        url, item = f"{PATH}/{response['id']}", response["output"][0]["id"]
        found = [
            error_of(post(server, OTHER, previous_response_id=response["id"]), 400),
            error_of(post(server, OTHER, input=[user("Hello"), {"id": item}]), 404),
            error_of(server.http.get(url, headers=OTHER), 404),
            error_of(server.http.get(f"{url}/input_items", headers=OTHER), 404),
            error_of(server.http.delete(url, headers=OTHER), 404),
        ]
        assert all("only if its request has store: true" in each["message"] for each in found)
        return [(each["param"], each["code"]) for each in found]

    stored = create(server, store=True)
    assert errors(stored) == errors(create(server))
    assert errors(stored)[:2] == [
        ("previous_response_id", "previous_response_not_found"),
        ("input[1]", "not_found"),
    ]
    assert reply_of(server.http.get(f"{PATH}/{stored['id']}")) == stored


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": [user("a"), {"role": "nobody"}]}, "input[1].role"),
        ({"input": [{"type": "function_call"}], "stream": True}, "input[0].call_id"),
        ({"input": [{"type": "item_reference", "id": 5}]}, "input[0].id"),
        ({"input": 5}, "input"),
        ({"store": "yes"}, "store"),
        ({"previous_response_id": ["resp_1"]}, "previous_response_id"),
    ],
)
def test_a_fault_names_its_place_in_the_clients_own_body(server, fields, param):
    chained = {"previous_response_id": create(server, store=True)["id"]}
    error = error_of(post(server, **chained | fields), 400)
    assert (error["param"], error["message"][: len(param) + 1]) == (param, f"{param} ")


def test_stored_items_count_towards_the_limit_of_a_body(server):
    large = user("Hello") | {"unread": "a" * 3 * 2**20}
    id = create(server, input=[large], store=True)["id"]
    (item,) = reply_of(server.http.get(f"{PATH}/{id}/input_items"))["data"]
    for fields in (
        {"previous_response_id": id, "input": [large]},
        {"input": [{"id": item["id"]}] * 2},
        {"input": [{"id": item["id"]}] * 10_000},
    ):
        error = error_of(post(server, **fields), 400)
        assert (error["code"], "4 MiB" in error["message"]) == ("context_length_exceeded", True)


def test_a_stream_that_is_abandoned_is_not_stored(server):
    endless = {"model": "model", "input": "Hello", "extra_body": {"ignore_eos": True}}
    with server.openai.responses.create(**endless, store=True, stream=True) as events:
        id = next(events).response.id
    create(server, store=True)  # so the slot is free, and earlier writes are done
    error_of(server.http.get(f"{PATH}/{id}"), 404)


@contextmanager
def failing_writes(server):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)


def test_a_write_that_fails_fails_the_request(server):
    first = create(server, store=True)
    with failing_writes(server):
        assert error_of(post(server, store=True), 507)["code"] == "storage_error"
        reply = post(server, store=True, stream=True, max_output_tokens=500, ignore_eos=True)
    *events, error, failed = named_events_of(reply)
    assert (error["code"], failed["response"]["store"]) == ("storage_error", False)
    assert "response.incomplete" not in {event["type"] for event in events}
    error_of(server.http.get(f"{PATH}/{failed['response']['id']}"), 404)
    assert create(server, store=True, previous_response_id=first["id"])["store"]


def test_a_server_that_can_have_no_data_folder_answers_and_says_that_it_stores_nothing(
    server, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "file"))
    with serving_all(f"--upstream={server.url}", "--upstream-api-key=none") as front:
        whole, streamed = (create(front, store=True, stream=stream) for stream in (False, True))
        assert whole["store"] is streamed["store"] is False
        error = error_of(post(front, previous_response_id=whole["id"]), 400)
        assert "stores no responses: cannot use the data folder" in error["message"]
        assert front.log().count("Responses are not stored") == 1


def test_a_batchs_lines_have_no_stored_state_and_say_so(server):
    stored = create(server, store=True)
    asks = [
        {"store": True},
        {"previous_response_id": stored["id"]},
        {"input": [{"id": stored["output"][0]["id"]}]},
    ]
    lines = [
        {"custom_id": str(n), "body": {"input": "Hello", **ASK, **ask}}
        for n, ask in enumerate(asks)
    ]
    _, (answered,), refused = outcome(server, submit(server, lines, PATH))
    assert answered["response"]["body"]["store"] is False
    assert ["only over HTTP" in str(line) for line in refused] == [True, True]


def test_an_upstreams_responses_are_kept_in_front_and_survive_a_kill(server, tmp_path):
    flags = f"--upstream={server.url}", "--upstream-api-key=none", f"--data-dir={tmp_path}"
    with serving_all(*flags) as front:
        error_of(front.http.get(f"{PATH}/{create(front)['id']}"), 404)
        assert not (tmp_path / "responses").exists()
        first = create(front, store=True, stream=True)
    error_of(post(server, input=[{"id": first["output"][0]["id"]}]), 404)
    files = [tmp_path / "responses", *tmp_path.glob("responses/*")]
    assert [path.stat().st_mode & 0o777 for path in files] == [0o700, 0o600, 0o600]

    with serving_all(*flags) as front:
        second = create(front, previous_response_id=first["id"])
        fault = post(front, previous_response_id=first["id"], input=[{"role": "nobody"}])
    whole = [user("Hello"), *first["output"], user("Hello")]
    assert said(second) == said(create(server, input=whole))
    assert error_of(fault, 400)["param"] == "input[0].role"
