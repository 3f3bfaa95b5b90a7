"""The controller dies, or a replica freezes."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import headway
from headway import exceptions, serve
from headway.deployments.control import CONTROLLER, control, find_actor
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
    with ThreadPoolExecutor() as threads:
        update = threads.submit(serve.run, Service.bind(2, gate.wait))
        (half_started,) = gate.waiters()
        kill_controller()
        assert handle.remote().result() == 1
        gate.open()
        update.result()
    assert handle.remote().result() == 2
    assert len(replicas("Service", state=None)) == 1
    assert not psutil.pid_exists(half_started)


@embedded_only
def test_a_controller_that_could_not_save_its_state_does_not_come_back_empty():
    handle = serve.run(Service.bind())
    (saved,) = current_backend().scratch.glob("controller-*")
    saved.write_bytes(b"")
    controller = find_actor(CONTROLLER)
    kill_controller()
    with pytest.raises(exceptions.ActorDiedError, match="its state could not be saved"):
        headway.get(control(controller, "table", 0))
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
