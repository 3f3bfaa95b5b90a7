"""The metrics and `Server-Timing` of models and jobs."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.jobs.batches import outcome, request, submit, wait
from tests.runtime.conftest import eventually
from tests.server.process import serving_all
from tests.server.wire import events_of, reply_of
from tests.telemetry.metrics.scraping import Scrape, timing
from tests.tiny import write_checkpoint

CONTEXT = 2**16
ENDLESS = {"prompt": "Hello", "max_tokens": CONTEXT - 100, "n": 64, "ignore_eos": True}
SHORT = {"prompt": [7] * 40, "max_tokens": 5, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_embedder):
    """The language model has one slot."""
    model = write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=CONTEXT)
    with serving_all(
        model, tiny_embedder, "--max-num-seqs=1", "--starvation-seconds=1e6"
    ) as server:
        yield server


def growth(server, **labels):
    """How much a metric has grown since now."""
    before = Scrape(server.http)
    return lambda name, **more: (
        Scrape(server.http)(name, **labels, **more) - before(name, **labels, **more)
    )


def check_tokens(server):
    grown = growth(server, priority="interactive", tenant="default")
    ask = SHORT | {"prompt": [8] * 40}
    whole = server.complete(**ask, priority=-1)
    streamed = server.complete(**ask, priority=-2, stream=True)
    assert reply_of(whole)["usage"]["completion_tokens"] == 5
    assert events_of(streamed)
    assert min(timing(whole)["compute"], timing(streamed)["compute"]) > 0
    assert (grown("prompt_tokens_total"), grown("cached_tokens_total")) == (80, 32)
    assert grown("output_tokens_total") == 10
    assert grown("time_to_first_token_seconds_count") == 2
    assert grown("time_between_tokens_seconds_count") == 8
    assert grown("requests_total", outcome="completed") == grown("requests_total") == 2
    eventually(lambda: not Scrape(server.http)("kv_held_tokens"))
    scrape = Scrape(server.http)
    assert 32 <= scrape("kv_cached_tokens") < scrape("kv_capacity_tokens")


def test_tokens_and_cache_hits_are_counted(server):
    check_tokens(server)


def test_a_split_model_counts_as_a_whole_one(tiny_model):
    with serving_all(tiny_model, "--stages=2") as server:
        check_tokens(server)
        assert Scrape(server.http)("requests_total") == 2
        assert Scrape(server.http)("replicas", state="ready") == 3


@pytest.mark.parametrize("flag", ["--speculation=off", "--stages=2"])
def test_drafts_are_counted(tiny_model, flag):
    with serving_all(tiny_model, flag) as server:
        reply = server.complete(**SHORT | {"max_tokens": 200, "logit_bias": {7: 100}})
        assert reply_of(reply)["usage"]["completion_tokens"] == 200
        scrape, names = Scrape(server.http), ("drafts", "accepted_tokens", "draft_tokens")
        drafts, accepted, drafted = (scrape(f"spec_decode_num_{name}_total") for name in names)
        assert accepted == drafted >= drafts
        assert (drafts > 0) == (flag != "--speculation=off")


def test_a_wait_for_a_slot_is_queueing_and_losing_one_is_a_preemption(server):
    grown = growth(server)
    with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}):
        assert Scrape(server.http)("kv_held_tokens") > 0
        with ThreadPoolExecutor() as threads:
            late = threads.submit(
                server.http.post, "/v1/completions", json=SHORT, headers={"X-Timeout": "0.3"}
            )
            eventually(lambda: late.done() or grown("requests_queued") == 1)
        assert late.result().status_code == 504
        assert timing(late.result())["queue"] > timing(late.result())["device"] == 0
        assert reply_of(server.complete(**SHORT, priority="interactive"))
        assert (grown("preemptions_total", priority="normal"), grown("requests_running")) == (1, 1)
    eventually(lambda: grown("requests_total", outcome="cancelled") == 1)
    assert server.complete(temperature=-1).status_code == 400
    assert [grown("requests_total", outcome=each) for each in ("expired", "invalid")] == [1, 1]


def test_an_encoder_counts_its_inputs_and_its_wait_for_the_device(server, tiny_embedder):
    grown = growth(server, deployment=str(tiny_embedder))
    with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}):
        body, headers = {"input": "tide"}, {"X-Priority": "bulk", "X-Timeout": "0.2"}
        starved = server.http.post("/v1/embeddings", json=body, headers=headers)
    reply = server.http.post("/v1/embeddings", json={"input": ["high", "low water"]})
    assert grown("encoded_inputs_total", priority="normal") == 2
    assert grown("prompt_tokens_total", priority="normal") == reply.json()["usage"]["total_tokens"]
    device = timing(starved)["device"] + timing(reply)["device"]
    assert 0 < grown("device_wait_seconds_total") == pytest.approx(device, abs=1e-4)


def test_an_upstream_is_counted_from_outside(server):
    with serving_all(f"--upstream={server.url}/v1") as front:
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        assert timing(front.complete(**SHORT))["device"] == 0
        chunks = events_of(front.complete(**SHORT, **usage))
        scrape = Scrape(front.http)
    assert scrape("requests_total", deployment="upstream", outcome="completed") == 2
    assert scrape("prompt_tokens_total") == 80 > scrape("cached_tokens_total") >= 32
    assert scrape("output_tokens_total") == 5 + len(chunks)
    assert scrape("time_to_first_token_seconds_count") == 1


def test_jobs_and_their_lines_are_counted(server):
    grown = growth(server, tenant="default")
    outcome(server, submit(server, [request(0), request(1), request(2, temperature=-1)]))
    assert [grown("job_lines_total", outcome=each) for each in ("completed", "failed")] == [2, 1]
    assert grown("requests_total", priority="bulk") == 3
    endless = submit(server, [request(0, **ENDLESS)])
    wait(server, endless, lambda batch: batch.status == "in_progress")
    assert grown("jobs_unfinished", status="in_progress") == grown("job_lines_left") == 1
    outcome(server, server.openai.batches.cancel(endless.id))
    assert [grown("jobs_ended_total", status=each) for each in ("completed", "cancelled")] == [1, 1]
    assert grown("jobs_unfinished") == 0


def test_the_manual_lists_every_metric(server):
    manual = (Path(__file__).parents[3] / "docs/guide/monitoring.md").read_text()
    manual = manual.split("\n## Metrics\n")[1].split("\n## ")[0]
    for family in Scrape(server.http).families:
        name = family.name.removeprefix("headway_") + "_total" * (family.type == "counter")
        assert f"`{name}`" in manual


def test_openmetrics_is_given_to_those_who_ask(server):
    reply = server.http.get("/metrics", headers={"Accept": "application/openmetrics-text"})
    assert reply.headers["content-type"].startswith("application/openmetrics-text")
    assert reply.text.endswith("# EOF\n")
