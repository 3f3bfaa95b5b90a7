"""The processes of a real `headway serve` are killed and frozen."""

import os
import pickle
import re
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.runtime.conftest import eventually
from tests.server.process import PATIENCE, run_headway, serving_all
from tests.server.wire import error_of, events_of, reply_of

HELLO = [{"role": "user", "content": "Hello"}]
LONG = {"prompt": "Hello", "max_tokens": 1500, "ignore_eos": True, "seed": 0}
"""Sampled, since a random model's greedy reply loops, and drafts would end it in a few steps."""


@pytest.fixture(scope="module")
def server(tiny_model, tiny_embedder):
    with serving_all(tiny_model, tiny_embedder) as server:
        yield server


def deaths(server):
    return server.http.get("/status").json()["deaths"]


def embeds(server):
    return server.http.post("/v1/embeddings", json={"input": "tide"}).status_code == 200


def test_a_model_frozen_in_a_step_holds_up_nobody_and_is_replaced(server, tiny_model):
    calm = reply_of(server.complete(**LONG))["choices"][0]["text"]
    (pid,) = server.replicas(str(tiny_model))
    with server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as reply:
        os.kill(pid, signal.SIGSTOP)
        assert embeds(server)
        late = server.http.post("/v1/completions", json=LONG, headers={"X-Timeout": "0.1"})
        assert error_of(late, 504)["code"] == "deadline_exceeded"
        assert psutil.Process(pid).status() == psutil.STATUS_STOPPED  # neither waited for its end
        eventually(lambda: server.http.get("/health").status_code == 503)
        reply.read()
    assert "".join(event["choices"][0]["text"] for event in events_of(reply)) == calm
    last = deaths(server)[-1]
    assert (last["pid"], last["cause"]) == (pid, "its process did not answer for 12 s")
    assert server.http.get("/health").status_code == 200
    assert last["cause"] in run_headway("status", "--url", server.url).stdout


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("chat/completions", {"messages": HELLO, "logprobs": True}),
        ("responses", {"input": "Hello", "max_output_tokens": 600}),
        ("messages", {"messages": HELLO}),
    ],
)
def test_a_stream_is_the_same_on_the_wire_when_its_replica_dies(server, tiny_model, path, fields):
    def without_identity(reply):
        assert len(set(re.findall("[0-9a-f]{24}", reply.text))) == 1
        return re.sub(r'[0-9a-f]{24}|"created(_at)?":\d+', "", reply.text)

    body = {"stream": True, "max_tokens": 600, "ignore_eos": True, "seed": 0} | fields
    for _ in range(2):  # the second has cached tokens to report
        calm = server.http.post(f"/v1/{path}", json=body)
    (pid,) = server.replicas(str(tiny_model))
    with server.http.stream("POST", f"/v1/{path}", json=body) as reply:
        os.kill(pid, signal.SIGKILL)
        reply.read()
    eventually(lambda: server.replicas(str(tiny_model)) not in ([], [pid]))
    assert without_identity(reply) == without_identity(calm)


def test_the_server_recovers_from_the_death_of_each_of_its_children(server, tiny_model):
    shaped = {"guided_choice": ["ebb"], "max_tokens": 8}
    assert reply_of(server.complete(**shaped))["choices"][0]["text"] == "ebb"
    for child in psutil.Process(server.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # it has gone with its parent
            child.kill()
        assert reply_of(server.complete(**shaped))["choices"][0]["text"] == "ebb"
        assert embeds(server)
    eventually(lambda: "controller" in [each["deployment"] for each in deaths(server)])
    (pid,) = eventually(lambda: server.replicas(str(tiny_model)))
    os.kill(pid, signal.SIGKILL)
    assert server.complete(max_tokens=1).status_code == 200
    eventually(lambda: server.http.get("/health").status_code == 200)


def test_the_server_exits_with_a_cause_if_its_controller_cannot_come_back(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import headway.serve\n"
        "app = headway.serve.deployment(lambda: headway.init(ignore_reinit_error=True).address)"
        ".bind()"
    )
    with serving_all("mine:app", cwd=tmp_path) as server:
        (saved,) = Path(server.http.post("/").text).parent.glob("controller-*")
        controller = pickle.loads(saved.read_bytes()).pid
        saved.write_bytes(b"")  # as a save into a full folder leaves it
        os.kill(controller, signal.SIGKILL)
        assert server.process.wait() == 1
        assert "error: the controller is lost" in server.log()
        assert "its state could not be saved" in server.log()


FREEZING = """
import os, pickle, signal
from headway import serve
from headway.deployments.control import supervision
from headway.runtime.session import current_backend

supervision.BUILT_IN_HEARTBEAT = 0.2, 1

@serve.deployment
class Freezer:
    def __call__(self, body):
        (saved,) = current_backend().scratch.glob("controller-*")
        os.kill(pickle.loads(saved.read_bytes()).pid, signal.SIGSTOP)

    def __del__(self):
        open("cleaned", "w").close()

app = Freezer.bind()
"""


def test_a_frozen_controller_does_not_keep_the_server_from_stopping_in_good_order(tmp_path):
    (tmp_path / "mine.py").write_text(FREEZING)
    with serving_all("mine:app", cwd=tmp_path) as server:
        server.http.post("/", json=0).raise_for_status()
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert "The controller is being killed" in server.log()
    assert (tmp_path / "cleaned").exists()
