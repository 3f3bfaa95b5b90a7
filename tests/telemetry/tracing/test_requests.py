"""One server takes a few requests and is stopped. The tests read its traces and its log."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.runtime.conftest import eventually
from tests.server.process import serving_all
from tests.telemetry.tracing.collector import collecting

PROMPT, KEY = "sesame", "sk-abracadabra"
TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
UNSAMPLED = "1" * 32

embedded_only = pytest.mark.parametrize("runtime", ["embedded"], indirect=True)


@dataclass
class Record:
    replies: dict
    spans: list
    exported: bytes
    log: str

    def trace(self, request_id):
        """Each span's name, with its parent's."""
        found = self.of(request_id)
        names = {span.id: span.name for span in found}
        return sorted((span.name, names.get(span.parent, span.parent)) for span in found)

    def of(self, request_id):
        (trace,) = {s.trace for s in self.spans if request_id in s.attributes.values()}
        return [span for span in self.spans if span.trace == trace]

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def events(self, text=""):
        return [each for each in map(json.loads, self.log.splitlines()) if text in each["message"]]


@pytest.fixture(scope="module", params=["embedded", "ray"])
def runtime(request, tiny_model):
    with ExitStack() as stack:
        flags = [tiny_model, "--served-model-name=model", "--device=cpu"]
        if request.param == "ray":
            context = stack.enter_context(request.getfixturevalue("shared_ray").program())
            flags = ["--address", context.address]
        collector = stack.enter_context(collecting())
        flags += ["--otlp-traces-endpoint", collector.url, "--api-key", KEY]
        flags += ["--log-format=json", "--log-level=debug"]
        targets, here = ("observed:app", "observed:graph"), Path(__file__).parent
        with serving_all(*targets, *flags, cwd=here, expects_traceback=True) as server:
            replies = send_requests(server, has_model=request.param == "embedded")
            for text in ("in a task", "in a replica", "in a batch", "about to", "process died"):
                eventually(lambda text=text: text in server.log())  # Ray relays them late
            for name in ("task outer", "task inner", "call Counter.add", "item Counter.check"):
                eventually(lambda name=name: [s.name for s in collector.spans()].count(name) > 1)
            replies["last"] = server.http.post(
                "/observed", json=1, headers={"X-Request-Id": "last"}
            )
            server.process.terminate()
            assert server.process.wait() == 0
            log = server.log()
    return Record(replies, collector.spans(), b"".join(collector.bodies), log)


def send_requests(server, has_model):
    replies = {}

    def send(id, path, body=None, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        method = "GET" if body is None else "POST"
        headers["X-Request-Id"] = id
        replies[id] = server.http.request(method, path, json=body, headers=headers)

    server.http.base_url = server.url.removesuffix("/observed")  # either app may be listed first
    server.http.headers["Authorization"] = f"Bearer {KEY}"
    parent = f"00-{TRACE}-{CALLER}-01"
    send("ask", f"/ask/{PROMPT}?q={PROMPT}", traceparent=parent, x_priority="interactive")
    send("unsampled", "/ask/a", traceparent=f"00-{UNSAMPLED}-{CALLER}-00")
    send("garbled", "/ask/a", traceparent="00-nonsense")
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(send, ["left", "right"], [f"/pair?q={PROMPT}"] * 2))
    send("check", f"/check?q={PROMPT}")
    send("fail", "/fail")
    send("die", "/observed", "die")
    send("graph", "/observed", PROMPT)
    send("stranger", f"/{PROMPT}", authorization=f"Bearer {KEY}x")
    send("health", "/health")
    if has_model:
        messages = [{"role": "user", "content": PROMPT}]
        send("chat", "/v1/chat/completions", {"messages": messages, "max_tokens": 2})
        send("stream", "/v1/completions", {"prompt": PROMPT, "stream": True, "priority": 3})
        send("refused", "/v1/completions", {"prompt": [PROMPT, 1], "max_tokens": PROMPT})
        send("unknown", f"/v1/models/{PROMPT}")
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as raw:
        raw.sendall(f"{PROMPT}\r\n\r\n".encode())
        raw.recv(1)
    return replies


ASKED = [
    ("hop Front", "GET /"),
    ("mine in a replica", "hop Front"),
    ("hop Back.measure", "mine in a replica"),
    ("task outer", "hop Back.measure"),
    ("mine in a task", "task outer"),
    ("task inner", "mine in a task"),
    ("call Counter.add", "hop Back.measure"),
]


def test_one_trace_continues_the_callers_through_hops_tasks_actors_and_users_spans(runtime):
    assert runtime.replies["ask"].json() == [len(PROMPT) + 1, "ask"]
    assert runtime.trace("ask") == sorted([("GET /", CALLER), *ASKED])
    assert {span.trace for span in runtime.of("ask")} == {TRACE}
    assert {span.resource["service.name"] for span in runtime.of("ask")} == {"headway"}


def test_spans_have_the_priority_tenant_and_wait_of_their_own_work(runtime):
    spans = {span.name: span.attributes for span in runtime.of("ask") if "mine" not in span.name}
    priorities = {name: each["headway.priority"] for name, each in spans.items()}
    assert priorities == dict.fromkeys(spans, -10) | {"task inner": -20}
    assert {each["headway.tenant"] for each in spans.values()} == {"default"}
    request = spans.pop("GET /")
    assert request["http.response.status_code"] == 200
    timing = "queue;dur={:.2f}, device;dur={:.2f}, compute;dur={:.2f}".format(
        *(request[f"headway.{part}_ms"] for part in ("queue", "device", "compute"))
    )
    assert timing == runtime.replies["ask"].headers["server-timing"]
    assert all(each["headway.wait_ms"] > 0 for each in spans.values())


def test_a_garbled_traceparent_starts_a_trace_and_an_unsampled_one_is_obeyed(runtime):
    assert runtime.trace("garbled") == sorted([("GET /", ""), *ASKED])
    assert runtime.replies["unsampled"].status_code == 200
    assert UNSAMPLED not in {span.trace for span in runtime.spans}


def test_every_span_belongs_to_a_request_and_probes_have_none(runtime):
    roots = [span for span in runtime.spans if span.parent in ("", CALLER)]
    ids = sorted(span.attributes.get("headway.request_id") for span in roots)
    assert ids == sorted(runtime.replies.keys() - {"health", "unsampled"})


def test_the_last_requests_spans_are_sent_before_the_server_ends(runtime):
    assert {span.name for span in runtime.of("last")} == {"POST /observed", "node double"}


def test_a_graphs_node_has_a_span(runtime):
    assert runtime.trace("graph") == [("POST /observed", ""), ("node double", "POST /observed")]


def test_a_batch_and_its_items_link_to_each_other_across_traces(runtime):
    (batch,), items = runtime.named("batch Back.pair"), runtime.named("item Back.pair")
    assert {item.attributes["headway.request_id"] for item in items} == {"left", "right"}
    assert batch.links == {item.id for item in items}
    assert [item.links for item in items] == [{batch.id}, {batch.id}]
    assert batch.parent in batch.links
    assert batch.attributes["headway.batch_size"] == 2
    assert runtime.named("mine in a batch")[0].parent == batch.id
    for id in ("left", "right"):
        assert ("item Back.pair", "hop Back.pair") in runtime.trace(id)


def test_a_batch_that_is_run_again_in_halves_fails_only_the_item_at_fault(runtime):
    assert runtime.replies["check"].json() == [False, True]
    batches = runtime.named("batch Counter.check")
    sizes = sorted((each.attributes["headway.batch_size"], each.failed) for each in batches)
    assert sizes == [(1, False), (1, True), (2, True)]
    errors = [each.attributes.get("error.type") for each in runtime.named("item Counter.check")]
    assert errors == [None, "ValueError"]


def test_a_failure_marks_its_spans(runtime):
    errors = {s.name: s.attributes["error.type"] for s in runtime.of("fail") if s.failed}
    assert errors == {"GET /": "500", "hop Front": "KeyError"}


@embedded_only
def test_a_models_requests_are_traced_whole_or_streamed(runtime):
    for id, route in ("chat", "POST /v1/chat/completions"), ("stream", "POST /v1/completions"):
        assert runtime.trace(id) == [(route, ""), ("hop model", route)]
    assert {span.attributes["headway.priority"] for span in runtime.of("stream")} == {3}


def test_neither_traces_nor_the_log_hold_a_prompt_or_a_key(runtime):
    for secret in (PROMPT, KEY):
        assert secret.encode() not in runtime.exported
        assert secret not in runtime.log


def test_every_process_logs_each_event_as_one_line_of_json(runtime):
    texts = "GET /", "in a replica", "in a task", "process died", "in a batch"
    assert len({runtime.events(text)[0]["pid"] for text in texts}) == len(texts)
    assert runtime.events("Invalid HTTP request")[0]["logger"] == "uvicorn.error"
    assert "about to\nfail" in runtime.events("about to")[0]["message"]
    assert runtime.events("in a replica")[0]["message"].endswith(
        'one\n{"level": "error"}\r\x1b[2J\u2028two :info_message: __ray_tqdm_magic_token__'
    )


@embedded_only
def test_a_request_that_asks_for_no_work_is_logged_with_its_keys_tenant(runtime):
    lines = {each["request_id"]: each for each in runtime.events("GET ")}
    assert lines["unknown"]["tenant"] == "default"
    assert "tenant" not in lines["stranger"]


def test_events_name_their_request_and_its_trace(runtime):
    for text in ("in a replica", "in a task", "GET /"):
        (event,) = [each for each in runtime.events(text) if each["request_id"] == "ask"]
        assert event["trace_id"] == TRACE
    assert (event["status"], event["priority"], event["tenant"]) == (200, -10, "default")
    (failure,) = [e for e in runtime.events("failed") if "on purpose" in e.get("traceback", "")]
    assert (failure["request_id"], failure["level"]) == ("fail", "error")
    assert failure["traceback"].startswith("Traceback")
    assert "\n" not in failure["message"]
    for text in ("in a batch", "process died"):
        assert "request_id" not in runtime.events(text)[0]
