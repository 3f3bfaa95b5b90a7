import json
import random
from types import SimpleNamespace
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from headway.jobs.records import LinePosition
from headway.jobs.sending import LineSender
from headway.jobs.spool import SpooledLine
from tests.jobs.batches import ENDLESS, as_file, done, ids, outcome, request, submit, text, wait
from tests.server.process import serving


def test_a_batch_gives_what_direct_requests_give_in_the_inputs_order(server, tiny_model, data_dir):
    requests = [request(n) for n in range(300)]
    created = submit(server, requests, metadata={"for": "tonight"}, completion_window="7d")
    assert (created.status, created.expires_at - created.created_at) == ("validating", 7 * 86_400)

    batch, output, errors = outcome(server, created)
    assert (batch.status, batch.metadata, batch.errors) == ("completed", {"for": "tonight"}, None)
    assert batch.model == str(tiny_model)
    assert batch.request_counts.to_dict() == {"total": 300, "completed": 300, "failed": 0}
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert (ids(output), errors, batch.error_file_id) == (ids(requests), [], None)
    for n in (0, 7, 299):
        assert (
            text(output[n]) == server.complete(**requests[n]["body"]).json()["choices"][0]["text"]
        )
    usages = [each["response"]["body"]["usage"] for each in output]
    assert batch.usage.total_tokens == sum(usage["total_tokens"] for usage in usages)
    assert server.openai.files.retrieve(batch.output_file_id).purpose == "batch_output"


@pytest.mark.parametrize(
    ("url", "body", "key"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}, "choices"),
        ("/v1/embeddings", {"input": ["tides", "moon"]}, "data"),
        ("/tokenize", {}, "tokens"),
    ],
)
def test_any_model_route_can_be_the_endpoint(server, url, body, key):
    _, (result,), _ = outcome(server, submit(server, [request("a", url, **body)], url))
    assert result["response"]["status_code"] == 200
    assert result["response"]["body"][key]


def test_a_lines_reply_follows_its_schema(server):
    class Verdict(BaseModel, extra="forbid"):
        tide: Literal["high", "low"]
        is_safe: bool

    url, schema = "/v1/chat/completions", {"name": "verdict", "schema": Verdict.model_json_schema()}
    body = {
        "messages": [{"role": "user", "content": "Can we sail?"}],
        "response_format": {"type": "json_schema", "json_schema": schema},
    }
    line = {"custom_id": "a", "url": url, "body": body}
    _, (result,), _ = outcome(server, submit(server, [line], url))
    (choice,) = result["response"]["body"]["choices"]
    assert Verdict.model_validate_json(choice["message"]["content"], strict=True)


def test_a_line_that_is_refused_fails_alone(server):
    requests = [
        request("first"),
        request("too long", prompt="tide " * 50_000),
        request("too large", prompt="tide " * 2**20),
        dict(reversed(request("id at the end", prompt="tide " * 2**20).items())),
        request("too complex", user=[[]] * 200_000),
        request("wrong field", temperature="hot"),
        request("wrong model", model="gpt-4"),
        request("last"),
    ]
    batch, output, errors = outcome(server, submit(server, requests))
    assert (batch.status, batch.request_counts.failed) == ("completed", 6)
    assert (ids(output), ids(errors)) == (["first", "last"], ids(requests[1:-1]))
    assert [each["response"]["status_code"] for each in errors] == [400, 413, 413, 400, 400, 404]
    assert "maximum context length" in errors[0]["error"]["message"]


def test_a_line_that_asks_for_a_stream_gets_its_whole_answer(server):
    streamed = request("b", prompt="Line a", stream=True, stream_options={"include_usage": True})
    _, output, _ = outcome(server, submit(server, [request("a"), streamed]))
    assert text(output[0]) == text(output[1]) != ""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_reads_alike_however_it_was_saved(server, encoding):
    requests = [request(f"{n}\u2028é", prompt="a\u2028b\x85é", echo=True) for n in range(3)]
    content = as_file(requests).decode().replace("\n", "\r\n \r\n").rstrip()
    _, output, _ = outcome(server, submit(server, content.encode(encoding)))
    assert ids(output) == ids(requests)
    assert all(text(each).startswith("a\u2028b\x85é") for each in output)


@pytest.mark.parametrize(
    ("third", "code", "cause"),
    [
        (b'{"custom_id": "c", "bo', "invalid_json_line", "not valid JSON"),
        (b"[1]", "invalid_json_line", "one whole JSON object"),
        (b"x" * 5 * 2**20, "invalid_json_line", "4 MiB"),
        ('{"custom_id": "é"}'.encode("cp1252"), "invalid_encoding", "not UTF-8"),
        (request("a"), "duplicate_custom_id", "also on line 1"),
        ({"body": {}}, "missing_required_parameter", "custom_id is required"),
        (request("c") | {"custom_id": 3}, "invalid_parameter", "custom_id must be"),
        (request("c") | {"body": "Hi"}, "invalid_parameter", "body must be"),
        (request("c") | {"method": "GET"}, "invalid_method", "POST"),
        (request("c", "/v1/embeddings"), "mismatched_endpoint", "/v1/completions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_file_fails_before_any_work(server, third, code, cause):
    third = third if isinstance(third, bytes) else json.dumps(third).encode()
    batch = wait(server, submit(server, as_file([request("a")]) + b"\n" + third))
    (error,) = batch.errors.data
    assert (batch.status, error.line, error.code) == ("failed", 3, code)
    assert cause in error.message
    assert (done(batch), batch.in_progress_at, batch.output_file_id) == (0, None, None)


@pytest.mark.parametrize(
    ("content", "code"), [(b" \n", "empty_file"), ([request("a", model="x")], "model_not_found")]
)
def test_a_file_with_nothing_to_run_fails(server, content, code):
    assert wait(server, submit(server, content)).errors.data[0].code == code


@pytest.mark.parametrize(
    "wrong",
    [
        {"endpoint": "/health"},
        {"completion_window": "soon"},
        {"completion_window": "0h"},
        {"metadata": {"a": 1}},
        {"metadata": dict.fromkeys("abcdefghijklmnopq", "")},
        {"input_file_id": "../headway.sqlite"},
    ],
    ids=str,
)
def test_a_faulty_field_is_named(server, wrong):
    file = server.openai.files.create(file=b"", purpose="batch")
    body = {"input_file_id": file.id, "endpoint": "/v1/completions", **wrong}
    assert [server.http.post("/v1/batches", json=body).json()["error"]["param"]] == list(wrong)


def test_two_jobs_with_the_same_ids_keep_their_own_answers(server):
    jobs = {
        word: submit(server, [request(n, prompt=f"{word} {n}", echo=True) for n in range(50)])
        for word in ("tide", "moon")
    }
    for word, batch in jobs.items():
        _, output, _ = outcome(server, batch)
        assert [text(each).startswith(f"{word} {n}") for n, each in enumerate(output)] == [
            True
        ] * 50
    listed = [batch.id for batch in server.openai.batches.list(limit=1)]
    assert listed[:2] == [jobs["moon"].id, jobs["tide"].id]


def test_a_long_job_shuts_out_neither_chat_nor_another_job_and_can_be_cancelled(server):
    requests = [request(n, **ENDLESS) for n in range(5000)]
    long = wait(server, submit(server, requests), done)
    server.openai.files.delete(long.input_file_id)
    assert server.chat().is_success
    assert wait(server, submit(server, [request(n) for n in range(20)])).status == "completed"

    assert server.openai.batches.cancel(long.id).status in ("cancelling", "cancelled")
    batch, output, errors = outcome(server, long)
    assert (batch.status, len(output)) == ("cancelled", batch.request_counts.completed)
    assert sorted(ids(output + errors)) == sorted(ids(requests))
    assert {each["error"]["code"] for each in errors} == {"batch_cancelled"}


def test_a_job_holds_few_lines_in_memory_if_they_are_large():
    line = SpooledLine(LinePosition("batch", 1, "a"), b"", "model", bytes(2**22))
    assert 0 < LineSender(SimpleNamespace(models={})).max_in_flight(line) < 8


def test_a_finished_batch_cannot_be_cancelled(server):
    batch = wait(server, submit(server, [request("a")]))
    with pytest.raises(openai.ConflictError, match="is completed"):
        server.openai.batches.cancel(batch.id)


def test_what_is_unanswered_when_the_window_ends_expires(server):
    requests = [request(n, **ENDLESS) for n in range(5000)]
    batch, output, errors = outcome(server, submit(server, requests, completion_window="1s"))
    assert (batch.status, len(output + errors)) == ("expired", 5000)
    assert {each["error"]["code"] for each in errors} == {"batch_expired"}


def test_lines_that_share_a_prefix_are_sent_together(tiny_model, tmp_path):
    rng = random.Random(0)
    prefixes = [[rng.randrange(10, 200) for _ in range(128)] for _ in range(30)]
    requests = [request(n, prompt=[*prefixes[n % 30], 10 + n // 30]) for n in range(300)]
    with serving(tiny_model, "--max-num-seqs=4", "--kv-cache-memory=400KB") as server:
        usage = wait(server, submit(server, requests)).usage
    assert usage.input_tokens_details.cached_tokens > 0.8 * usage.input_tokens
