"""The controller or the gateway dies, or a process freezes."""

import asyncio
import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest

import headway
from headway import exceptions, serve
from headway.deployments.control import supervision
from headway.deployments.control.protocol import ControllerProtocol
from headway.deployments.control.system_actors import (
    CONTROLLER,
    LARGE_BYTES,
    SavedState,
    call_control,
    find_actor,
)
from headway.deployments.routing.table_cache import current_table_cache
from headway.runtime.session import current_backend
from tests.deployments.conftest import replicas
from tests.runtime.conftest import embedded_only, eventually

pytestmark = pytest.mark.usefixtures("runtime")


@serve.deployment
class Service:
    def __init__(self, version=1, on_start=lambda: None):
        on_start()
        self.version = version

    async def __call__(self, function=lambda: None):
        function()
        return self.version


def kill_controller():
    current_backend().kill(find_actor(CONTROLLER), no_restart=False)


def deaths():
    return [(each["deployment"], each["cause"]) for each in serve.status()["deaths"]]


def test_a_restarted_controller_keeps_the_replicas_and_mends_later_deaths():
    handle = serve.run(Service.options(num_replicas=2).bind(), name="app", route_prefix="/here")
    kept, lost = replicas("Service")
    kill_controller()
    eventually(deaths)
    assert replicas("Service") == [kept, lost]
    assert serve.status()["apps"] == [{"name": "app", "route_prefix": "/here"}]
    assert serve.status().applications["app"].status == "RUNNING"
    os.kill(lost, signal.SIGKILL)
    eventually(lambda: len(now := replicas("Service")) == 2 and lost not in now)
    assert deaths() == [("controller", "its process died"), ("Service", "its process died")]
    assert serve.status()["deaths"][-1]["pid"] == lost
    assert handle.remote().result() == 1
    assert serve.run(Service.bind(2), name="app").remote().result() == 2
    eventually(lambda: not psutil.pid_exists(kept))


@embedded_only
def test_an_update_that_the_controllers_death_cuts_short_is_made_again(gate):
    handle = serve.run(Service.bind())
    patient = Service.options(graceful_shutdown_timeout_s=10**6)
    with ThreadPoolExecutor() as threads:
        update = threads.submit(serve.run, patient.bind(2, gate.wait))
        (half_started,) = gate.waiters()
        kill_controller()
        assert handle.remote().result() == 1
        gate.waiters(2)  # the first one's constructor was not waited for
        gate.open()
        update.result()
    assert handle.remote().result() == 2
    assert len(replicas("Service", state=None)) == 1
    assert not psutil.pid_exists(half_started)


@embedded_only
def test_a_graphs_call_ends_in_its_version_though_the_controller_dies_as_that_drains(gate):
    @serve.deployment
    class Step:
        def __init__(self, word, on_call=lambda: None):
            self.word, self.on_call = word, on_call

        def add(self, text):
            self.on_call()
            return text + self.word

    def graph(word):
        with serve.InputNode() as text:
            first = Step.options(name="first").bind(word, gate.wait).add.bind(text)
            return Step.options(name="second").bind(word).add.bind(first)

    reply = serve.run(graph("a")).remote("")
    gate.waiters()
    with ThreadPoolExecutor() as threads:
        update = threads.submit(serve.run, graph("b"))
        eventually(lambda: any(t.closing for t in current_table_cache().fetch().targets.values()))
        kill_controller()
        eventually(deaths)
        gate.open()
        assert reply.result() == "aa"
        assert update.result().remote("").result() == "bb"


@embedded_only
def test_large_arguments_are_saved_once_and_go_with_their_app():
    def large_files():
        saved = current_backend().scratch.glob("controller-*.*[0-9a-f]")
        return {path: path.stat().st_mtime_ns for path in saved}

    handle = serve.run(Service.bind(weights := os.urandom(2 * LARGE_BYTES)))
    written = large_files()
    serve.run(Service.bind(), name="other")
    assert len(written) == 1
    assert large_files() == written
    kill_controller()
    eventually(deaths)
    os.kill(lost := replicas("Service")[0], signal.SIGKILL)
    eventually(lambda: lost not in replicas("Service"))
    assert handle.remote().result() == weights
    serve.delete("default")
    assert large_files() == {}


@embedded_only
def test_a_save_into_a_folder_that_is_gone_fails_without_raising():
    assert SavedState("gone/state").save("anything") is False


@embedded_only
def test_a_controller_that_could_not_save_its_state_does_not_come_back_empty():
    handle = serve.run(Service.bind())
    (saved,) = current_backend().scratch.glob("controller-*")
    saved.write_bytes(b"")
    controller = find_actor(CONTROLLER)
    kill_controller()
    with pytest.raises(exceptions.ActorDiedError, match="its state could not be saved"):
        headway.get(call_control(controller, ControllerProtocol.poll_table, 0))
    assert handle.remote().result() == 1


def test_a_frozen_replica_is_replaced_and_its_calls_go_elsewhere():
    quick = {"health_check_period_s": 0.05, "health_check_timeout_s": 1}
    handle = serve.run(Service.options(**quick).bind())
    (frozen,) = replicas("Service")
    os.kill(frozen, signal.SIGSTOP)
    eventually(lambda: replicas("Service", "unresponsive") == [frozen] or deaths())
    serve.get_app_handle()  # this process has now heard of it
    assert handle.remote().result() == 1
    assert deaths() == [("Service", "its process did not answer for 3 s")]
    eventually(lambda: not psutil.pid_exists(frozen))


def test_a_replica_whose_method_blocks_its_event_loop_is_not_taken_for_frozen():
    quick = {"health_check_period_s": 0.01, "health_check_timeout_s": 0.7}
    handle = serve.run(Service.options(**quick).bind())
    assert handle.remote(lambda: time.sleep(2.5)).result() == 1
    assert deaths() == []


@embedded_only
def test_a_frozen_controller_shows_in_the_status_and_is_restarted(monkeypatch):
    monkeypatch.setattr(supervision, "BUILT_IN_HEARTBEAT", (0.01, 0.5))
    serve.run(Service.bind())
    (saved,) = current_backend().scratch.glob("controller-*")
    frozen, table_cache = pickle.loads(saved.read_bytes()).pid, current_table_cache()
    os.kill(frozen, signal.SIGSTOP)

    async def watch():
        watching, problems = (
            asyncio.create_task(supervision.watch_controller(table_cache)),
            set(),
        )
        while not table_cache.table.status["deaths"]:
            problems.add(table_cache.table.status["problem"])
            await asyncio.sleep(0.005)
        watching.cancel()
        return problems

    assert asyncio.run(watch()) == {None, "the controller does not answer"}
    assert [each["pid"] for each in serve.status()["deaths"]] == [frozen]


def test_a_restarted_gateway_opens_its_port_behind_the_latest_key(port, http):
    def status(key):
        with suppress(httpx.TransportError):
            return http.post("/", headers={"Authorization": f"Bearer {key}"}).status_code

    serve.run(Service.bind(), port=port, api_key="old")
    serve.run(Service.bind(), port=port, api_key="new", allowed_hosts=["tides.test"])
    current_backend().kill(find_actor("gateway"), no_restart=False)
    serve.delete("none")  # it returns once the gateway has caught up
    assert (eventually(lambda: status("new")), status("old")) == (200, 401)
    hosts = "tides.test", "other.test"
    assert [http.get("/health", headers={"Host": h}).status_code for h in hosts] == [200, 403]


@embedded_only
def test_a_model_that_freezes_as_it_loads_fails_its_start(tiny_model):
    class Freezing:  # an argument, which the replica unpickles as it starts
        def __reduce__(self):
            return signal.raise_signal, (signal.SIGSTOP,)

    quick = {"health_check_period_s": 0.05, "health_check_timeout_s": 0.3}
    with pytest.raises(exceptions.DeploymentFailedError, match=r"did not answer for 0\.9 s"):
        serve.run(serve.model(tiny_model, max_model_len=Freezing(), **quick))
    assert serve.status()["deployments"] == []
