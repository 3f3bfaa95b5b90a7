"""`headway serve --upstream`: before a second Headway, and before a mock that misbehaves."""

import asyncio
import json
import os
import signal
import socket
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Queue

import anthropic
import openai
import pytest

from headway.client.connection import RemoteServer
from headway.exceptions import (
    DeploymentUnavailableError,
    HeadwayError,
    InvalidRequest,
    UpstreamError,
)
from headway.hosting.upstream.client import UpstreamAddress, UpstreamClient
from headway.hosting.upstream.replies import read_events
from tests.jobs.batches import ids, outcome, request, submit, wait
from tests.server.process import run_headway, serving, serving_all
from tests.server.wire import error_of, events_of, named_events_of, reply_of
from tests.tiny import write_checkpoint

CONTEXT = 2**16
ENDLESS = {"prompt": "Hello", "max_tokens": CONTEXT - 100, "n": 64, "ignore_eos": True}
"""Hours of work."""
NEVER_STARVED = "--starvation-seconds=1e6"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """It has one slot, and is told no priorities."""
    model = write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=CONTEXT)
    with serving(model, "--max-num-seqs=1") as server:
        yield server


@pytest.fixture(scope="module")
def front(engine):
    with serving_all(f"--upstream={engine.url}/v1", NEVER_STARVED) as server:
        yield server


def ask(server, headers=None, **fields):
    body = {"prompt": "Hello", "max_tokens": 2, **fields}
    return server.http.post("/v1/completions", json=body, headers=headers)


@contextmanager
def asking(server, **fields):
    """The client waits for its reply, and leaves when the block ends."""
    url = server.http.base_url
    with closing(HTTPConnection(url.host, url.port)) as client:
        client.request("POST", "/v1/completions", json.dumps(fields), dict(server.http.headers))
        yield


def slot_is_taken(engine):
    return ask(engine, {"X-Timeout": "0.2"}).status_code == 504


def test_it_finds_the_models(front, engine):
    (model,) = reply_of(front.http.get("/v1/models"))["data"]
    assert (model["id"], model["kind"], model["max_model_len"]) == ("model", None, None)
    assert f"Serving model (upstream 127.0.0.1:{engine.http.base_url.port})" in front.ready_message
    assert RemoteServer(front.url, None).first_model() == "model"
    assert "'model'" in error_of(front.chat(model="other"), 404)["message"]


def test_replies_and_streams_are_the_engines_own(front, engine):
    fields = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
    (choice,) = reply_of(engine.chat(**fields))["choices"]
    assert reply_of(front.chat(**fields))["choices"] == [choice]
    chunks = events_of(front.chat(**fields, stream=True, priority="bulk"))
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    assert text == choice["message"]["content"]
    assert reply_of(front.http.post("/tokenize", json={"prompt": "Hello"}))["tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_keeps_its_status_message_and_field(front, engine, stream):
    fields = {"temperature": -1, "stream": stream}
    assert error_of(front.chat(**fields), 400) == error_of(engine.chat(**fields), 400)


def test_a_client_that_leaves_a_stream_frees_the_engine(front, engine):
    with front.http.stream("POST", "/v1/completions", json={**ENDLESS, "stream": True}):
        assert slot_is_taken(engine)
    assert reply_of(ask(engine))


def test_a_deadline_stops_a_running_request(front, engine):
    assert error_of(ask(front, {"X-Timeout": "0.2"}, **ENDLESS), 504)["code"] == "deadline_exceeded"
    assert "deadline_exceeded" in ask(front, {"X-Timeout": "0.3"}, **ENDLESS, stream=True).text
    assert reply_of(ask(engine))


def test_bulk_work_is_withdrawn_for_an_urgent_request_and_then_sent_again(front, engine):
    with asking(front, **ENDLESS, priority="bulk"):
        for _ in range(2):
            while not slot_is_taken(engine):
                pass
            assert reply_of(ask(front))
    assert reply_of(ask(engine))


def test_a_keys_limit_holds_in_front_of_an_engine(engine, tmp_path):
    (keys := tmp_path / "keys.toml").write_text(
        'keys = [{key = "a", tenant = "t", best_priority = "bulk"}, {key = "b", tenant = "t"}]'
    )
    with serving_all(f"--upstream={engine.url}", f"--keys={keys}", NEVER_STARVED) as front:
        front.http.headers["x-api-key"] = "a"
        with asking(front, **ENDLESS, priority="interactive"):
            while not slot_is_taken(engine):
                pass
            assert reply_of(ask(front, {"x-api-key": "b"}))


class Mock(ThreadingHTTPServer):
    """A body's `script` says what to do at each try: a status, a status and a body, "drop",
    or a fault below. A body that the script gives is ended by closing the connection."""

    def __init__(self, models):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = models
        self.outage = None  # what every request gets, whatever its script
        self.tries = defaultdict(list)  # the path, headers and body of each, by the body's `user`
        self.hanging, self.left = Queue(), Queue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        listings = {"/v1/models": self.server.models, "/empty/v1/models": []}
        if self.path in listings:
            self.reply(200, json.dumps({"data": [{"id": id} for id in listings[self.path]]}))
        else:
            self.reply(200 if self.path.startswith("/html") else 404, "<html>\n</html>")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        tries = self.server.tries[body.get("user")]
        tries.append((self.path, self.headers, body))
        script = body.get("script", [200])
        match self.server.outage or script[min(len(tries), len(script)) - 1]:
            case [status, text]:
                self.send_response(status)
                self.send_header("Retry-After", 0)
                self.end_headers()
                self.wfile.write(text.encode())
            case "hang":
                if body.get("stream"):
                    self.reply(200, 'data: {"part": 1}\n\n', length=1000)
                self.server.hanging.put(body["user"])
                with suppress(ConnectionError):
                    self.rfile.read()  # until the connection is closed
                self.server.left.put(body["user"])
            case "cut":
                self.reply(200, 'data: {"part": 1}\n\n', length=1000)
            case "html":
                self.reply(200, "<html></html>")
            case "unloaded":
                self.reply(404, '{"error": {"message": "gone", "code": "model_not_found"}}')
            case 200:
                self.reply(200, sse({"ok": True}, DONE) if body.get("stream") else '{"ok": true}')
            case int(status):
                self.reply(status, json.dumps({"error": {"message": f"said {status}"}}))

    def reply(self, status, text, length=None):
        self.send_response(status)
        self.send_header("Content-Length", length or len(text))
        self.send_header("Retry-After", 0)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


DONE = "data: [DONE]"


def sse(*events):
    """Each is a chunk, or an event's own text."""
    texts = (each if isinstance(each, str) else f"data: {json.dumps(each)}" for each in events)
    return "".join(f"{text}\n\n" for text in texts)


def delta(text, finish_reason=None, index=0):
    choice = {"index": index, "delta": {"content": text}, "finish_reason": finish_reason}
    return {"choices": [choice]}


def said(message, **fields):
    return json.dumps({"error": {"message": message, **fields}})


@contextmanager
def mocking(*models):
    with Mock(list(models)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def mock():
    with mocking("first", "second", "llama3:latest") as server:
        yield server


@pytest.fixture(scope="module")
def keyed(mock):
    flags = "--api-key=callers-key", "--upstream-api-key=engines-key", NEVER_STARVED
    with serving_all(f"--upstream={mock.url}", *flags) as server:
        server.http.headers["Authorization"] = "Bearer callers-key"
        server.openai.api_key = "callers-key"
        yield server


@pytest.fixture
def user(request):
    return request.node.name


def test_the_engine_is_never_asked_to_store_a_response_or_to_find_one(keyed, mock, user):
    script = [[200, json.dumps({"id": "resp_1", "output": []})]]
    body = {"input": "Hi", "user": user, "script": script}
    asks = [{}, {"store": True}, {"store": True}]
    replies = [reply_of(keyed.http.post("/v1/responses", json=body | ask)) for ask in asks]
    assert len({reply["id"] for reply in replies}) == 3
    line = {"custom_id": "a", "body": body | {"previous_response_id": "resp_1"}}
    _, _, (refused,) = outcome(keyed, submit(keyed, [line], "/v1/responses"))
    assert "only over HTTP" in str(refused)
    assert [sent["store"] for _, _, sent in mock.tries[user]] == [False] * 3


def test_a_body_passes_with_the_engines_key_and_without_its_urgency(keyed, mock, user):
    body = {"model": "second", "user": user, "tools": [{"new": None}], "input": "é\u2028"}
    urgency = {"priority": "bulk", "service_tier": "flex"}
    assert reply_of(keyed.http.post("/v1/embeddings", json=body | urgency)) == {"ok": True}
    ((path, headers, sent),) = mock.tries[user]
    assert (path, sent) == ("/v1/embeddings", body)
    assert headers["Authorization"] == "Bearer engines-key"
    assert "callers-key" not in str(headers)
    assert "engines-key" not in keyed.http.get("/status").text + keyed.ready_message


@pytest.mark.parametrize("stream", [False, True])
def test_passing_failures_are_retried(keyed, mock, user, stream):
    response = keyed.chat(
        user=user, script=[429, 500, "drop" if stream else 503, 200], stream=stream
    )
    assert (events_of(response) if stream else [reply_of(response)]) == [{"ok": True}]
    assert [body["model"] for _, _, body in mock.tries[user]] == ["first"] * 4


@pytest.mark.parametrize(
    ("theirs", "ours", "code", "tries"),
    [
        (404, 404, None, 1),
        (429, 429, "overloaded", 4),
        (500, 500, None, 4),
        (502, 503, "unavailable", 4),
        (503, 503, "unavailable", 4),
        (504, 503, "unavailable", 4),
    ],
)
def test_a_lasting_failure_says_whether_to_wait(keyed, mock, user, theirs, ours, code, tries):
    error = error_of(keyed.chat(user=user, script=[theirs]), ours)
    assert f"said {theirs}" in error["message"]
    assert (error["code"], len(mock.tries[user])) == (code, tries)


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_in_another_format_is_never_a_success(keyed, mock, user, stream):
    assert "html" not in keyed.chat(user=user, script=["html", 200], stream=stream).text
    assert len(mock.tries[user]) == 2


def test_a_wrong_upstream_key_is_not_blamed_on_the_caller(keyed, user):
    assert "--upstream-api-key" in error_of(keyed.chat(user=user, script=[401]), 401)["message"]
    with pytest.raises(HeadwayError, match="--upstream-api-key"):
        list(RemoteServer(keyed.url, "callers-key").chat({"user": user, "script": [401]}))


def test_a_job_fails_only_the_lines_that_are_at_fault(keyed, user):
    engines = {
        "key": 401,
        "account": 403,
        "timeout": 408,
        "code": "unloaded",
        "bare": 404,
        "proxy": [405, "<html>Not Allowed</html>"],
        "ollama": [404, said('model "first" not found, try pulling it first')],
        "llama.cpp": [400, said("model is not loaded")],
    }
    scripts = {id: [answer, 200] for id, answer in engines.items()}
    lines = {
        "own": [400, 200],
        "quoted": [[400, said("too long: 'model not found'")], 200],
        "reference": [[404, said("no such response", param="previous_response_id")], 200],
        "crash": [500],
        "disguised": [[200, said("bad prompt", code=400)], 200],
    }
    requests = [request(id, user=user + id, script=each) for id, each in (scripts | lines).items()]
    _, output, errors = outcome(keyed, submit(keyed, requests))
    assert (ids(output), ids(errors)) == (list(engines), list(lines))


@pytest.mark.parametrize("outage", [[404, ""], [500, said("the runner has died")], [522, ""]])
def test_a_job_pauses_while_the_engine_fails_every_request(keyed, mock, outage):
    mock.outage = outage
    try:
        batch = wait(keyed, submit(keyed, map(request, range(20))), lambda batch: batch.errors)
    finally:
        mock.outage = None
    assert "paused" in batch.errors.data[0].message
    _, output, errors = outcome(keyed, batch)
    assert (len(output), errors) == (20, [])


def test_a_404_fails_a_line_only_on_a_route_that_has_never_answered(keyed, user):
    def completed(name, *script):
        line = request("a", "/v1/rerank", user=user + name, script=script)
        return outcome(keyed, submit(keyed, [line], "/v1/rerank"))[0].request_counts.completed

    assert [completed("a", 404, 200), completed("b", 200), completed("c", 404, 200)] == [0, 1, 1]


def test_a_reply_that_the_engine_gave_up_is_sent_again(keyed, user):
    script = [[200, json.dumps(delta("Ti", "abort"))], 200]
    assert reply_of(keyed.chat(user=user, script=script)) == {"ok": True}


def test_a_name_without_its_tag_means_the_latest(keyed, mock, user):
    assert reply_of(keyed.chat(user=user, model="llama3")) == {"ok": True}
    _, output, _ = outcome(keyed, submit(keyed, [request("a", user=user, model="llama3")]))
    assert ids(output) == ["a"]
    assert [body["model"] for _, _, body in mock.tries[user]] == ["llama3:latest"] * 2
    assert keyed.openai.models.retrieve("llama3").id == "llama3:latest"
    assert error_of(keyed.chat(model="llama3:70b"), 404)["code"] == "model_not_found"


BREAKS = {
    "closed": ("", "ended before its reply was whole"),
    "half an event": ('data: {"choi', "not in OpenAI's format"),
    "error": (sse({"error": {"message": "no memory"}}, DONE), "no memory"),
    "error object": (sse({"object": "error", "message": "no memory"}, DONE), "no memory"),
    "error field": (sse('error: {"message": "no memory"}', DONE), "no memory"),
    "error event": (sse("event: error\ndata: no memory", DONE), "no memory"),
    "aborted": (sse(delta("", "abort"), DONE), "gave up"),
    "one choice of two": (sse(delta("", "stop", index=1)), "ended before"),
}


@pytest.mark.parametrize(("rest", "cause"), BREAKS.values(), ids=BREAKS)
def test_a_broken_stream_never_ends_as_a_whole_one(keyed, user, rest, cause):
    fields = {"user": user, "script": [[200, sse(delta("Ti")) + rest]]}
    for response in (keyed.chat(**fields, stream=True), keyed.complete(**fields, stream=True)):
        assert cause in events_of(response)[-1]["error"]["message"]
        assert "[DONE]" not in response.text
    chunks = keyed.openai.chat.completions.create(
        model="first", messages=[], stream=True, extra_body=fields
    )
    with pytest.raises(openai.APIError, match=cause):
        list(chunks)
    with pytest.raises(HeadwayError, match=cause):
        list(RemoteServer(keyed.url, "callers-key").chat(fields))


def test_a_stream_is_whole_without_done_once_every_choice_has_finished(keyed, user):
    chunks = [delta("Ti"), delta("des", "stop")]
    fields = {"user": user, "script": [[200, sse(*chunks)]], "stream": True}
    assert events_of(keyed.chat(**fields)) == chunks
    assert "error" in events_of(keyed.chat(**fields, n=2))[-1]


FAILED = {"type": "response.failed", "response": {"error": {"message": "no memory"}}}


@pytest.mark.parametrize(
    "rest", ["", sse(DONE), sse({"type": "error", "message": "no memory"}), sse(FAILED)]
)
def test_the_clients_notice_a_broken_stream_of_named_events(keyed, user, rest):
    def fields(first):
        script = [[200, sse(first) + rest]]
        return {"model": "first", "stream": True, "extra_body": {"user": user, "script": script}}

    cause = "no memory" if "no memory" in rest else "ended before"
    created = fields({"type": "response.created", "response": {"id": "r"}})
    with pytest.raises(openai.APIError, match=cause):
        list(keyed.openai.responses.create(**created))
    raw = keyed.http.post("/v1/responses", json=created["extra_body"] | {"stream": True})
    assert [each["type"] for each in named_events_of(raw)[1:]] == ["error", "response.failed"]
    start = {"type": "message_start", "message": {}}
    with (
        anthropic.Anthropic(base_url=keyed.url, api_key="callers-key") as client,
        pytest.raises(anthropic.APIStatusError, match=cause),
    ):
        list(client.messages.create(messages=[], max_tokens=1, **fields(start)))


def test_chat_notices_that_any_servers_stream_was_cut(mock, user):
    def ask(*events):
        fields = {"user": user, "script": [[200, sse(*events)]]}
        return "".join(text for _, text in RemoteServer(mock.url, None).chat(fields))

    separated = f"data: {json.dumps(delta('a' + chr(0x2028)), ensure_ascii=False)}"
    assert ask(separated, DONE) == ask(separated, delta("", "stop")) == "a\u2028"
    with pytest.raises(HeadwayError, match="ended before its reply did"):
        ask(delta("Ti"))
    with pytest.raises(HeadwayError, match="the context is full"):
        ask(delta("Ti"), 'error: {"code": 400, "message": "the context is full"}', DONE)


def test_several_upstreams_are_served_and_an_id_stays_with_the_first_to_list_it():
    def answerer(model):
        user = f"{model} {len(one.tries) + len(two.tries)}"
        assert reply_of(server.chat(model=model, user=user))
        (engine,) = (each for each in (one, two) if user in each.tries)
        return engine, engine.tries[user][0][1]["Authorization"]

    def relist(engine, name, *added):
        """The health checks would take ten seconds to replace the replica."""
        engine.models += added
        os.kill(*server.replicas(name), signal.SIGKILL)
        while added[-1] not in [model.id for model in server.openai.models.list()]:
            time.sleep(0.02)

    with mocking("a") as one, mocking("b") as two:
        flags = f"--upstream={one.url}", f"--upstream={two.url}"
        with serving_all(*flags, "--upstream-api-key=k1", "--upstream-api-key=") as server:
            assert [model.id for model in server.openai.models.list()] == ["a", "b"]
            assert answerer("a") == answerer(None) == (one, "Bearer k1")
            assert answerer("b") == (two, None)
            metrics = server.http.get("/metrics").text
            assert 'deployment="upstream"' in metrics
            assert 'deployment="upstream-2"' in metrics

            relist(one, "upstream", "b", "c")
            assert [answerer(id)[0] for id in "bc"] == [two, one]
            relist(two, "upstream-2", "a", "d")
            assert [answerer(id)[0] for id in "abd"] == [one, two, two]
            assert server.log().count("Two models are named 'b'") == 1


def test_a_model_of_our_own_hides_an_upstreams_and_the_log_says_so(tiny_model):
    with mocking("model", "b") as engine, serving(tiny_model, f"--upstream={engine.url}") as server:
        assert reply_of(server.chat(model="model"))["choices"]
        assert reply_of(server.chat(model="b")) == {"ok": True}
        assert "Two models are named 'model'" in server.log()


def test_a_stream_that_breaks_ends_with_an_error_and_is_not_repeated(keyed, mock, user):
    part, failure = events_of(keyed.chat(user=user, script=["cut"], stream=True))
    assert part == {"part": 1}
    assert "connection to the upstream failed" in failure["error"]["message"]
    assert len(mock.tries[user]) == 1


def test_a_stalled_chat_withdraws_another_models_bulk_work_but_not_its_stream(keyed, mock):
    bulk = {"model": "second", "priority": "bulk", "script": ["hang", 200]}
    chat = {"user": "chat", "script": ["hang"]}
    with ThreadPoolExecutor() as threads:
        whole = threads.submit(keyed.chat, user="whole", **bulk)
        assert mock.hanging.get() == "whole"
        with asking(keyed, **chat):
            assert mock.left.get() == "whole"
        assert reply_of(whole.result()) == {"ok": True}
    begun = {"user": "begun", "stream": True, **bulk}
    with keyed.http.stream("POST", "/v1/completions", json=begun):
        assert ask(keyed, {"X-Timeout": "0.7"}, **chat).status_code == 504
        # The stream has the only place, so this one's deadline passes while it waits.
        assert ask(keyed, {"X-Timeout": "0.1"}, user="held", **bulk).status_code == 504
    assert [len(mock.tries[user]) for user in ("whole", "begun", "held")] == [2, 1, 0]


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_an_unreachable_upstream_is_one_line_without_its_password(closed_port):
    url = f"http://me:secret@127.0.0.1:{closed_port}/v1?key=secret"
    result = run_headway("serve", "--port=0", f"--upstream={url}")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert f"http://127.0.0.1:{closed_port}/v1/models: the connection" in result.stderr
    assert "secret" not in result.stderr


def test_an_upstream_that_has_gone_fails_its_health_check(closed_port):
    client = UpstreamClient(UpstreamAddress.parse(f"127.0.0.1:{closed_port}", None))
    with pytest.raises(DeploymentUnavailableError, match="cannot connect"):
        asyncio.run(client.check(["first"]))


def test_other_models_fail_the_health_check_but_a_missing_list_does_not(mock):
    def check(path, known_ids):
        asyncio.run(UpstreamClient(UpstreamAddress.parse(mock.url + path, None)).check(known_ids))

    for path in ("", "/empty", "/html", "/none"):
        check(path, mock.models[::-1])
    with pytest.raises(DeploymentUnavailableError, match="models have changed"):
        check("", ["first"])


@pytest.mark.parametrize(
    ("path", "cause"), [("empty", "no models"), ("html", "OpenAI's format"), ("none", "404")]
)
def test_an_upstream_without_models_is_refused(mock, path, cause):
    with pytest.raises(DeploymentUnavailableError, match=cause) as refusal:
        asyncio.run(UpstreamClient(UpstreamAddress.parse(f"{mock.url}/{path}", None)).models())
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("text", ["host:1", "http://host:1/", "http://me:pw@host:1/v1/"])
def test_an_address_has_one_spelling(text):
    assert UpstreamAddress.parse(text, None).url("/v1/models") == "http://host:1/v1/models"


@pytest.mark.parametrize("text", ["", "ftp://me:pw@host", "me:pw@host:99999", "me:1/pw@host"])
def test_a_bad_address_is_refused_without_being_quoted(text):
    with pytest.raises(InvalidRequest, match="must be a URL") as refusal:
        UpstreamAddress.parse(text, None)
    assert "pw" not in str(refusal.value)


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_events_are_read_wherever_the_stream_is_cut(size):
    stream = (
        ': ping\r\n\r\nevent: a\r\ndata: {"text":\r\ndata: "é\u2028"}\r\n\r\ndata:{"text": "b"}\n\n'
        'data: {"error": {"message": "too long", "code": 400}}\n\n'
    ).encode()
    texts = []

    async def pieces():
        for start in range(0, len(stream), size):
            yield stream[start : start + size]

    async def read():
        async for chunks in read_events(pieces()):
            texts.extend(chunk["text"] for chunk in chunks)

    with pytest.raises(UpstreamError, match="too long") as failure:
        asyncio.run(read())
    assert (texts, failure.value.status) == (["é\u2028", "b"], 400)
