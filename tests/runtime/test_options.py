"""What only Headway does with options and with the state API. `tests/ray_api` has the rest."""

import json
import os

import psutil
import pytest

import headway
from headway import exceptions
from headway.job_config import JobConfig
from headway.runtime.core.task_states import MAX_ENDED
from headway.runtime.embedded.worker_pool import MAX_ENVIRONMENTS
from headway.runtime.options import ActorOptions
from headway.util import state
from tests.runtime.conftest import embedded_only, eventually, output


@headway.remote
def call(function):
    return function()


class Caller:
    def call(self, function):
        return function()


def blas_threads():
    import numpy  # noqa: F401 - loads the library
    from threadpoolctl import threadpool_info

    (count,) = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
    return count


def torch_threads():
    import torch

    return torch.get_num_threads()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core allows only one thread")
@embedded_only
def test_thread_pools_follow_num_cpus_although_workers_are_reused(runtime):
    counts = [headway.get(call.options(num_cpus=n).remote(blas_threads)) for n in (1, 2, 1, 0)]
    assert counts == [1, 2, 1, 1]
    actor = headway.remote(Caller).remote()
    assert headway.get([actor.call.remote(each) for each in (blas_threads, torch_threads)]) == [
        1,
        1,
    ]


def test_an_actor_with_all_cores_has_no_limit_on_its_threads(runtime):
    unlimited = headway.remote(Caller)
    unlimited._options = ActorOptions(all_cores=True)
    actor = unlimited.remote()
    assert headway.get(actor.call.remote(lambda: os.environ.get("OMP_NUM_THREADS"))) is None


def test_a_programs_own_thread_count_reaches_its_workers(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    with headway.init("local", num_cpus=1, _temp_dir="/nowhere", local_mode=False):
        assert headway.get(call.remote(lambda: os.environ["OMP_NUM_THREADS"])) == "3"


@embedded_only
def test_short_tasks_with_other_variables_never_share_a_worker(runtime):
    read = headway.remote(lambda: os.environ.get("COLOUR"))
    teal = read.options(runtime_env={"env_vars": {"COLOUR": "teal"}})
    refs = [(teal if number % 50 == 49 else read).remote() for number in range(500)]
    assert headway.get(refs) == 10 * [*49 * [None], "teal"]


@embedded_only
def test_only_the_latest_sets_of_variables_keep_idle_workers(runtime):
    def pid(number):
        own = call.options(runtime_env={"env_vars": {"NUMBER": str(number)}})
        return headway.get(own.remote(os.getpid))

    first, *_, last = map(pid, range(MAX_ENVIRONMENTS + 1))
    eventually(lambda: not psutil.pid_exists(first))
    assert pid(MAX_ENVIRONMENTS) == last


def test_work_that_no_node_suits_fails_at_once(runtime):
    for options, cause in (
        ({"label_selector": {"zone": "north"}}, "must run on a node that matches"),
        ({"accelerator_type": "H100"}, "accelerator_type:H100"),
        ({"memory": 2**60}, "memory"),
    ):
        with pytest.raises(exceptions.TaskUnschedulableError, match=cause):
            headway.get(call.options(**options).remote(int))
        actor = headway.remote(Caller).options(**options).remote()
        with pytest.raises(exceptions.ActorUnschedulableError, match=cause):
            headway.get(actor.call.remote(int))


def test_init_declares_labels_memory_and_accelerators():
    with headway.init(labels={"zone": "north"}, _memory=1000, resources={"accelerator_type:T4": 1}):
        assert headway.cluster_resources()["memory"] == 1000
        t4 = headway.util.accelerators.NVIDIA_TESLA_T4
        suited = call.options(label_selector={"zone": "!in(east, west)"}, accelerator_type=t4)
        assert headway.get(suited.remote(int)) == 0
        with pytest.raises(exceptions.TaskUnschedulableError):
            headway.get(call.options(label_selector={"zone": "!north"}).remote(int))


def test_a_logging_config_reaches_the_workers(script):
    (line,) = output(
        script("""
        import logging
        headway.init(logging_config=headway.LoggingConfig(encoding="JSON", log_level="INFO"))
        headway.get(headway.remote(lambda: logging.getLogger("shop").info("open")).remote())
        """)
    )
    assert json.loads(line)["message"] == "open"


@embedded_only
def test_options_that_headway_lacks_are_refused_by_name(runtime):
    actor_class = headway.remote(Caller)
    refusals = {
        "^name must be a non-empty string; got 7": lambda: actor_class.options(name=7),
        "^max_pending_calls must be -1": lambda: actor_class.options(max_pending_calls=5),
        "^runtime_env must be": lambda: call.options(runtime_env={"env_vars": {"A=B": "c"}}),
        "runtime_env's pip needs": lambda: call.options(runtime_env={"pip": ["a"]}).remote(int),
        "no option local_mode": lambda: headway.init(local_mode=True),
        "^job_config must be": lambda: headway.init(job_config={}),
        "^default_actor_lifetime": lambda: JobConfig(default_actor_lifetime="detached"),
        "no option jvm_options": lambda: JobConfig(jvm_options=["-Xmx1g"]),
        "^log_level must be": lambda: headway.LoggingConfig(log_level="LOUD"),
        "^filters must name one of": lambda: state.list_tasks(filters=[("worker_id", "=", "1")]),
        "^filters must be": lambda: state.list_actors(filters=[("state", "<", "DEAD")]),
        "cannot read the state of": lambda: state.list_actors("127.0.0.1:1"),
    }
    for message, slip in refusals.items():
        with pytest.raises(exceptions.InvalidRequest, match=message):
            slip()


def test_none_keeps_the_urgency_that_the_decorator_set(runtime):
    bulk = headway.remote(priority="bulk")(lambda: headway.current_urgency().priority)
    assert headway.get(bulk.options(priority=None).remote()) == 10


@embedded_only
def test_only_the_latest_ended_tasks_are_remembered(runtime):
    nothing = headway.remote(lambda: None)
    headway.get(first := nothing.remote())
    headway.get([nothing.remote() for _ in range(MAX_ENDED)])
    assert state.get_task(first) is None
    with pytest.warns(UserWarning, match=f"only 100 of {MAX_ENDED} are listed"):
        assert len(state.list_tasks()) == 100


@embedded_only
def test_an_actor_is_listed_from_before_it_starts_until_after_its_last_handle(runtime, gate):
    class Slow:
        def __init__(self, _):
            gate.wait()

    def row():
        (found,) = state.list_actors()
        return found.state, found.num_restarts

    blocker = call.remote(gate.wait)
    actor = headway.remote(Slow).options(max_restarts=1).remote(blocker)
    assert row() == ("DEPENDENCIES_UNREADY", 0)
    gate.open()
    eventually(lambda: row() == ("ALIVE", 0))
    gate.path.unlink()
    headway.kill(actor, no_restart=False)
    assert row() == ("RESTARTING", 1)
    del actor
    eventually(lambda: row() == ("DEAD", 1))


def test_a_call_to_an_async_actor_is_listed_while_it_waits_for_its_argument(runtime, gate):
    @headway.remote
    class Echo:
        async def echo(self, value):
            return value

    call = Echo.remote().echo.remote(headway.remote(gate.wait).remote())
    assert state.get_task(call).state == "PENDING_ARGS_AVAIL"
    gate.open()
    headway.get(call)
