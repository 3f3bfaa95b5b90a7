"""`headway serve` with a mix of targets, and the commands around it."""

import json
import os
import signal
import subprocess
import sys
import threading

import pytest

from tests.cli.test_serve import only_error
from tests.runtime.conftest import eventually
from tests.server.process import PATIENCE, run_headway, serving_all
from tests.server.wire import error_of, events_of, reply_of

APP = """
import asyncio, pathlib
from headway import serve

@serve.deployment
class Echo:
    async def __call__(self, body):
        if body == "slow":
            pathlib.Path("started").touch()
            await asyncio.sleep(0.5)
        return body

    def __del__(self):
        pathlib.Path("tidied").touch()

@serve.deployment
class Broken:
    def __init__(self):
        raise KeyError("no such index")

app, broken = Echo.bind(), Broken.bind()
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine.py").write_text(APP)
    return tmp_path


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, tiny_model, tiny_embedder, tiny_reranker):
    folder = tmp_path_factory.mktemp("app")
    (folder / "mine.py").write_text(APP)
    targets = tiny_embedder, "mine:app", tiny_reranker, tiny_model
    with serving_all(*targets, "--api-key=none", cwd=folder) as server:
        server.http.headers["Authorization"] = "Bearer none"
        yield server


def test_each_route_finds_its_model_and_the_app_has_the_rest(mixed, tiny_embedder):
    assert len(mixed.openai.models.list().data) == 3
    vectors = mixed.openai.embeddings.create(model=str(tiny_embedder), input=["a", "b"])
    assert [len(each.embedding) for each in vectors.data] == [64, 64]
    assert reply_of(mixed.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]}))[
        "results"
    ]
    assert reply_of(mixed.chat())["choices"]
    assert mixed.http.post("/", json=[1]).json() == [1]
    assert mixed.http.post("/", headers={"Authorization": ""}).status_code == 401
    assert "has no chat" in error_of(mixed.chat(model=str(tiny_embedder)), 400)["message"]


def test_a_header_says_when_inputs_were_cut(mixed):
    body = {"input": ["short", "tide " * 5000]}
    assert mixed.http.post("/v1/embeddings", json=body).headers["X-Truncated-Inputs"] == "1"
    assert mixed.http.post("/v1/embeddings", json=body | {"truncate": False}).status_code == 400


def test_status_as_a_table_and_as_json(mixed):
    flags = "status", "--url", mixed.url, "--api-key=none"
    assert json.loads(run_headway(*flags, "--json").stdout) == mixed.http.get("/status").json()
    assert ["default", "Echo", "ready"] in [
        line.split()[:3] for line in run_headway(*flags).stdout.splitlines()
    ]
    assert "--api-key" in only_error(run_headway(*flags[:3]))


def test_a_stream_survives_its_replica_over_http(mixed, tiny_model):
    body = {"prompt": "Hello", "max_tokens": 1500, "ignore_eos": True, "seed": 0}
    calm = reply_of(mixed.complete(**body))["choices"][0]["text"]
    with mixed.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        os.kill(*mixed.replicas(str(tiny_model)), signal.SIGKILL)
        reply.read()
    assert "".join(event["choices"][0]["text"] for event in events_of(reply)) == calm


def test_a_later_error_is_a_streams_last_event(mixed):
    body = {
        "prompt": ["Hello"] * 16,
        "n": 64,
        "max_tokens": 2000,
        "ignore_eos": True,
        "stream": True,
    }
    reply = mixed.http.post("/v1/completions", json=body, headers={"X-Timeout": "3"})
    assert events_of(reply)[-1]["error"]["code"] == "deadline_exceeded"


def test_a_script_joins_the_running_server(folder):
    program = """
import headway, sys
from headway import serve
headway.init(address=sys.argv[1])
print(serve.get_app_handle("default").remote("joined").result())
serve.run(serve.deployment(lambda body: 2 * body, name="double").bind(), name="double")
"""
    with serving_all("mine:app", cwd=folder) as server:
        command = [sys.executable, "-c", program, server.address]
        assert subprocess.check_output(command, text=True) == "joined\n"
        assert server.http.post("/double", json=4).json() == 8


def test_sigterm_drains_an_app(folder):
    with serving_all("mine.py:app", cwd=folder) as server:

        def stop():
            eventually((folder / "started").exists)
            server.process.terminate()

        threading.Thread(target=stop).start()
        assert server.http.post("/", json="slow").json() == "slow"
        assert (server.process.wait(PATIENCE), (folder / "tidied").exists()) == (0, True)


@pytest.mark.parametrize(
    ("target", "says"),
    [
        ("yours:app", "there is no module yours"),
        ("mine:ap", "it has app, broken"),
        ("mine:Echo", "write app = Echo.bind(...)"),
    ],
)
def test_a_wrong_target_is_one_line(folder, target, says):
    assert says in only_error(run_headway("serve", target, "--port=0", cwd=folder))


def test_two_files_with_one_module_name_are_refused(folder):
    (folder / "other").mkdir()
    (folder / "other" / "mine.py").write_text(APP)
    result = run_headway("serve", "mine.py:app", "other/mine.py:app", "--port=0", cwd=folder)
    assert "the module name mine is taken" in only_error(result)


def test_a_constructor_that_raises_stops_the_start_with_its_traceback(folder):
    result = run_headway("serve", "mine:app", "mine:broken", "--port=0", cwd=folder)
    assert (result.returncode, result.stdout) == (1, "")
    assert 'raise KeyError("no such index")' in result.stderr


def test_graph_draws_an_app(folder):
    assert run_headway("graph", "mine:app", cwd=folder).stdout == "Echo\n"
    assert run_headway("graph", "mine:app", "--format=mermaid", cwd=folder).stdout.startswith(
        "flow"
    )
