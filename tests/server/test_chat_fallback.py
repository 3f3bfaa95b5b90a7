"""Responses and Messages in front of an engine that has only chat completions."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from headway.exceptions import UpstreamError
from headway.hosting.upstream.chat_replies import ChatReplyReader
from tests.hosting.test_upstream import DONE, delta, said, sse
from tests.jobs.batches import outcome, submit
from tests.server.process import serving_all
from tests.server.test_formats import ASKS, each_format, post
from tests.server.test_messages import CALLING, HELLO, IMAGE, TOOLS, connect
from tests.server.wire import anthropic_error_of, error_of, named_events_of, reply_of

CHAT = "/v1/chat/completions"
ANSWER = 200, json.dumps({"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]})
MODELS = "model", "405", "501", "unloaded"
"""A number is the status with which that model's missing routes answer."""


class ChatOnly(BaseHTTPRequestHandler):
    """Answers a chat with the next status and text in its server's `script`, or from `engine`."""

    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": id} for id in MODELS]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, body))
        if body["model"] == "unloaded":
            self.reply(404, said("model 'unloaded' not found"))
        elif self.path != CHAT:
            self.reply(int(body["model"].replace("model", "404")), '{"detail": "Not Found"}')
        elif self.server.script:
            self.reply(*self.server.script.pop(0))
        else:
            response = self.server.engine.http.post(CHAT, json=body | {"model": "model"})
            self.reply(response.status_code, response.text)

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def proxy(server):
    with ThreadingHTTPServer(("127.0.0.1", 0), ChatOnly) as proxy:
        proxy.engine = server
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        yield proxy
        proxy.shutdown()


@pytest.fixture(scope="module")
def front(proxy):
    with serving_all(f"--upstream=http://127.0.0.1:{proxy.server_port}") as server:
        yield server


@pytest.fixture(autouse=True)
def _empty_script(proxy):
    proxy.script, proxy.seen = [], []


def chats(proxy):
    return [body for path, body in proxy.seen if path == CHAT]


def anonymous(reply, id):
    """Without what differs between two replies to one request."""
    if isinstance(reply, list):
        return [anonymous(each, id) for each in reply]
    if isinstance(reply, dict):
        return {k: anonymous(v, id) for k, v in reply.items() if k not in ("created_at", "usage")}
    return reply.replace(id[-24:], "") if isinstance(reply, str) else reply


@each_format
def test_a_reply_is_the_one_that_the_engine_gives_on_its_own_route(front, server, method):
    post(server, method)  # fills the cache
    own, translated = (reply_of(post(each, method, seed=0)) for each in (server, front))
    assert anonymous(translated, translated["id"]) == anonymous(own, own["id"])
    assert translated["usage"] == own["usage"]

    def events(each):
        streamed = named_events_of(post(each, method, seed=0, stream=True))
        return anonymous(streamed, (streamed[0].get("response") or streamed[0]["message"])["id"])

    assert events(front) == events(server)


@each_format
def test_a_job_is_translated_and_counts_its_tokens(front, server, method):
    url = f"/v1/{method}"
    requests = [{"custom_id": id, "url": url, "body": ASKS[method]} for id in "ab"]
    batch, output, errors = outcome(front, submit(front, requests, url))
    own, count = (
        reply_of(each.http.post("/v1/messages/count_tokens", json=ASKS["messages"]))
        for each in (server, front)
    )
    assert (len(output), errors, count) == (2, [], own)
    assert batch.usage.input_tokens == 2 * count["input_tokens"]


@pytest.mark.parametrize("model", ["405", "501"])
def test_a_missing_route_is_tried_once(front, proxy, model):
    for _ in range(2):
        assert reply_of(post(front, "responses", model=model))["output"]
    assert [path for path, _ in proxy.seen] == ["/v1/responses", CHAT, CHAT]
    messages = [{"role": "system", "content": ASKS["responses"]["instructions"]}, HELLO]
    assert chats(proxy)[0] == {"model": model, "messages": messages, "max_tokens": 4}


def test_a_missing_model_is_not_taken_for_a_missing_route(front, proxy):
    assert "not found" in error_of(post(front, "responses", model="unloaded"), 404)["message"]
    assert not chats(proxy)


def test_an_agents_request_is_fitted_to_what_the_engine_takes(front, proxy):
    proxy.script = [
        (400, said('"model" does not support thinking')),
        (500, said("image input is not supported")),
        (400, said("maximum context length is 99 tokens. However, you requested 32020 tokens")),
        ANSWER,
    ]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}
    late = {"role": "system", "content": "Hurry"}
    reply = post(
        front,
        "messages",
        system="x-anthropic-billing-header: cch=1; Be brief",
        messages=[HELLO, late, CALLING, {"role": "user", "content": [result]}],
        tools=TOOLS,
        tool_choice={"type": "tool", "name": "Stay"},
        output_config={"effort": "high"},
    )
    assert reply_of(reply)["content"] == [{"type": "text", "text": "Hi"}]
    first, *_, last = chats(proxy)
    assert first.keys() - last.keys() == {"reasoning_effort", "max_tokens"}
    assert first["messages"][-1]["content"][0]["type"] == "image_url"
    assert [(each["role"], each["content"]) for each in last["messages"]] == [
        ("system", "Be brief"),
        ("user", "Hello\n\nHurry"),
        ("assistant", ""),
        ("tool", "[An image was left out here: you cannot read it.]"),
    ]
    assert "refused image_url parts for model" in front.log()
    (tool,) = last["tools"]
    assert (tool["function"]["name"], last["tool_choice"]) == ("Stay", "required")


@pytest.mark.parametrize(("fields", "text"), [({"timings": {}}, "i"), ({}, "Hi")])
def test_a_prefill_is_continued_and_only_llama_cpp_repeats_it(front, proxy, fields, text):
    proxy.script = [(200, json.dumps(json.loads(ANSWER[1]) | fields))]
    reply = post(front, "messages", messages=[HELLO, {"role": "assistant", "content": "H"}])
    assert reply_of(reply)["content"][0]["text"] == text
    assert chats(proxy)[0]["continue_final_message"]


def test_a_question_about_an_image_keeps_the_engines_refusal_until_the_next(front, proxy):
    proxy.script = [(400, said("not a multimodal model"))] * 2 + [ANSWER]
    reply = post(front, "messages", messages=[{"role": "user", "content": [IMAGE]}])
    assert anthropic_error_of(reply, 400)["message"] == "not a multimodal model"
    image = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
    assert reply_of(post(front, "responses", input=[image, HELLO]))["output"]
    assert chats(proxy)[-1]["messages"][-1]["content"].endswith("cannot read it.]\n\nHello")


@pytest.mark.parametrize(
    "message",
    [
        "The prompt is longer than the maximum model length. For image inputs, count multimodal",
        "At most 1 image(s) may be provided in one prompt",
        "Failed to load image or audio file",
        "Unrecognized request argument supplied: chat_template_kwargs",
    ],
)
def test_nothing_that_the_engine_could_read_or_the_client_named_is_dropped(front, proxy, message):
    proxy.script = [(400, said(message))] * 3
    result = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}
    turns = [HELLO, CALLING, {"role": "user", "content": [result]}]
    reply = post(front, "messages", messages=turns, chat_template_kwargs={"a": 1})
    assert message in anthropic_error_of(reply, 400)["message"]
    first, last = chats(proxy)[0], chats(proxy)[-1]
    assert (last["messages"], last["chat_template_kwargs"]) == (first["messages"], {"a": 1})


def test_a_choice_of_tools_holds_on_an_engine_that_ignores_it(front, proxy):
    proxy.script = [ANSWER]
    reply_of(post(front, "messages", tools=TOOLS, tool_choice={"type": "none"}))
    assert not chats(proxy)[0].keys() & {"tools", "tool_choice"}
    reply = post(front, "messages", tool_choice={"type": "any"})
    assert "tools lacks" in anthropic_error_of(reply, 400)["message"]


@pytest.mark.parametrize(
    "message",
    [
        "request (120 tokens) exceeds the available context size (99 tokens), try increasing it",
        "This model's maximum context length is 99 tokens. However, your request has 120 input",
        "The decoder prompt (length 120) is longer than the maximum model length of 99. Make",
        "The input (120 tokens) is longer than the model's context length (99 tokens).",
    ],
)
def test_a_long_prompt_gets_the_error_on_which_agents_compact(front, proxy, message):
    proxy.script = [(400, said(message))] * 6
    error = anthropic_error_of(post(front, "messages"), 400)
    assert error["message"] == "prompt is too long: 120 tokens > 99 maximum"
    streamed = post(front, "responses", {"Accept": "text/event-stream"}, stream=True)
    failed = named_events_of(streamed)[-1]["response"]
    assert failed["error"]["code"] == error_of(front.chat(), 400)["code"]
    assert failed["error"]["code"] == "context_length_exceeded"


def call(index, arguments, name=None, id=None):
    function = {"name": name, "arguments": arguments}
    return {"content": None, "tool_calls": [{"index": index, "id": id, "function": function}]}


STREAMS = {
    "interleaved": [
        call(0, "", "f", "a"),
        call(1, '{"b"', "g", "b"),
        call(0, '{"a":'),
        call(1, ": 2}"),
        call(0, " 1}"),
    ],
    "one index": [call(0, '{"a": 1}', "f", "a"), call(0, {"b": 2}, "g", "b")],
    "no index or id": [call(None, '{"a": 1}', "f"), call(None, '{"b": 2}', "g")],
    "repeated names": [call(0, '{"a": ', "f"), call(0, "1}", "f"), call(1, '{"b": 2}', "g")],
}


@pytest.mark.parametrize("deltas", STREAMS.values(), ids=STREAMS)
def test_calls_become_blocks_however_the_engine_streams_them(front, proxy, deltas):
    deltas = [{"reasoning": "H", "tool_calls": None}, {"reasoning_content": "m"}, *deltas]
    usage = {"prompt_tokens": 7, "completion_tokens": 3, "prompt_tokens_details": None}
    last = {"choices": [{"delta": None, "finish_reason": "stop"}], "usage": usage}
    proxy.script = [(200, sse(*({"choices": [{"delta": each}]} for each in deltas), last))]
    with connect(front) as client, client.messages.stream(model="model", **ASKS["messages"]) as s:
        message = s.get_final_message()
    thinking, *calls = message.content
    assert (thinking.thinking, message.stop_reason) == ("Hm", "tool_use")
    assert [(each.name, each.input) for each in calls] == [("f", {"a": 1}), ("g", {"b": 2})]
    assert (message.usage.input_tokens, message.usage.output_tokens) == (7, 3)


def test_a_call_is_passed_on_as_it_comes_and_what_follows_waits_for_it():
    reader = ChatReplyReader()

    def passed(sent):
        chunks = reader.chunks([{"choices": [{"delta": sent}]}])
        return [chunk["choices"][0]["delta"] for chunk in chunks]

    assert passed(call(0, "{", "f")) == [
        {"tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
    ]
    assert passed({"content": "Hi"}) == []
    assert [each.get("content") for each in passed(call(0, "}"))] == [None, "Hi"]
    with pytest.raises(UpstreamError, match="not in OpenAI's format"):
        ChatReplyReader().whole({"choices": []})


def test_a_reply_without_usage_counts_nothing_and_claims_nothing(front, proxy):
    choice = {"message": call(None, None, "f"), "finish_reason": None}
    proxy.script = [(200, json.dumps({"choices": [choice]})), (200, sse(delta("", "length"), DONE))]
    message = reply_of(post(front, "messages"))
    assert (message["content"][0]["input"], message["usage"]["input_tokens"]) == ({}, 0)
    *_, end, _ = named_events_of(post(front, "messages", stream=True))
    assert end["delta"]["stop_reason"] == "max_tokens"
    proxy.script = [ANSWER]
    count = front.http.post("/v1/messages/count_tokens", json=ASKS["messages"])
    assert "does not count" in anthropic_error_of(count, 501)["message"]


def test_a_broken_stream_ends_as_a_failed_response(front, proxy):
    proxy.script = [(200, sse(delta("Ti")))]
    events = named_events_of(post(front, "responses", stream=True))
    assert [each["type"] for each in events[-2:]] == ["error", "response.failed"]
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
