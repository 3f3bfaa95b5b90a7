import enum
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from headway import exceptions, serve
from tests.deployments.conftest import replicas
from tests.runtime.conftest import embedded_only, eventually, free_resources

pytestmark = pytest.mark.usefixtures("runtime")


@serve.deployment
class Service:
    def __init__(self, version=1, on_start=lambda: None):
        on_start()
        self.version = version

    def __call__(self, function=lambda: None):
        function()
        return self.version


@serve.deployment
class Caller:
    def __init__(self, service, version=1):
        self.service, self.version = service, version

    async def __call__(self):
        return self.version, await self.service.remote()


@contextmanager
def under_load(handle):
    """Gives the set of answers, which gets any error too."""
    answers, stop = set(), threading.Event()

    def call():
        while not stop.is_set():
            try:
                answers.add(handle.remote().result())
            except Exception as error:
                answers.add(error)

    threads = [threading.Thread(target=call) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        eventually(lambda: answers)
        yield answers
    finally:
        stop.set()
        for thread in threads:
            thread.join()


@embedded_only
def test_a_dead_replica_is_replaced_and_only_its_started_call_fails(gate):
    handle = serve.run(Service.options(max_ongoing_requests=1).bind())
    started = handle.remote(gate.wait)
    (pid,) = gate.waiters()
    waiting = [handle.options(priority=priority).remote() for priority in (-1, 0, 0, 1)]
    os.kill(pid, signal.SIGKILL)
    waiting.append(handle.remote())
    with pytest.raises(exceptions.ReplicaDiedError, match="a replica of Service died"):
        started.result()
    assert [each.result() for each in waiting] == [1] * 5
    assert replicas("Service") not in ([], [pid])


def test_a_constructor_that_raises_shows_its_traceback_and_stops_the_start():
    with pytest.raises(exceptions.DeploymentFailedError, match=r"(?s)Service.*__init__.*ZeroDiv"):
        serve.run(Caller.bind(Service.bind(on_start=lambda: 1 / 0)))
    assert serve.status() == {"deployments": [], "apps": [], "deaths": [], "problem": None}


def test_calls_stop_waiting_while_replacements_keep_failing(tmp_path):
    (needed := tmp_path / "needed").touch()
    handle = serve.run(Service.bind(on_start=needed.read_text))
    needed.unlink()
    os.kill(*replicas("Service"), signal.SIGKILL)
    with pytest.raises(exceptions.DeploymentUnavailableError, match="FileNotFoundError"):
        handle.remote().result()
    needed.touch()
    eventually(lambda: replicas("Service"))
    assert handle.remote().result() == 1


@embedded_only
def test_a_change_of_options_keeps_the_reason_why_there_is_no_replica(tmp_path, gate):
    needed, held = tmp_path / "needed", tmp_path / "held"

    def start():
        if held.exists():
            gate.wait()
        needed.read_text()

    def deployment():
        return serve.status()["deployments"][0]

    needed.touch()
    handle = serve.run(Service.bind(on_start=start))
    needed.unlink()
    os.kill(*replicas("Service"), signal.SIGKILL)
    with pytest.raises(exceptions.DeploymentUnavailableError):
        handle.remote().result()
    held.touch()
    gate.waiters()  # so no later failure can give the reason again
    two = Service.options(num_replicas=2).bind(on_start=start)
    (updating := threading.Thread(target=serve.run, args=[two])).start()
    eventually(lambda: deployment()["wanted_replicas"] == 2)
    reason = deployment()["error"]
    needed.touch()
    gate.open()
    updating.join()
    assert "FileNotFoundError" in reason


def test_a_rolling_update_drops_nothing_and_keeps_what_has_not_changed():
    with under_load(serve.run(Caller.bind(Service.options(num_replicas=2).bind()))) as answers:
        caller, services = replicas("Caller"), replicas("Service")
        serve.run(Caller.bind(Service.options(num_replicas=2).bind(2)))
        eventually(lambda: (1, 2) in answers)
        assert replicas("Caller") == caller
        assert not set(services) & set(replicas("Service", None))
        serve.run(Caller.bind(Service.options(name="Renamed").bind(3), 2))
        eventually(lambda: (2, 3) in answers)
    assert answers == {(1, 1), (1, 2), (2, 3)}
    assert not any(map(psutil.pid_exists, caller + services))


def test_a_version_that_fails_to_start_leaves_the_old_one_serving():
    with under_load(serve.run(Caller.bind(Service.bind()))) as answers:
        before = serve.status()
        with pytest.raises(exceptions.DeploymentFailedError):
            serve.run(Caller.bind(Service.bind(2, on_start=lambda: os._exit(1)), 2))
        assert serve.status() == before
    assert answers == {(1, 1)}


def test_options_change_in_place_and_a_bad_config_is_undone():
    @serve.deployment(user_config={"by": 2})
    class Scale:
        def reconfigure(self, config):
            self.by = None
            self.by = config["by"]

        def __call__(self):
            return self.by

    assert (handle := serve.run(Scale.bind())).remote().result() == 2
    (first,) = replicas("Scale")
    serve.run(Scale.options(user_config={"by": 3}, num_replicas=2).bind())
    assert (first in replicas("Scale"), len(replicas("Scale"))) == (True, 2)
    with pytest.raises(exceptions.DeploymentFailedError, match="KeyError"):
        serve.run(Scale.options(user_config={}).bind())
    assert {handle.remote().result() for _ in range(6)} == {3}


def test_a_replica_whose_health_check_fails_is_replaced():
    @serve.deployment(health_check_period_s=0.02)
    class Patient:
        well = True

        def check_health(self):
            assert self.well

        def __call__(self):
            self.well = False
            return os.getpid()

    sick = serve.run(Patient.bind()).remote().result()
    eventually(lambda: replicas("Patient") not in ([], [sick]))


def test_deleting_lets_calls_finish_and_runs_the_finaliser(gate, tmp_path):
    @serve.deployment
    class Tidy:
        def __call__(self):
            return gate.wait() or "finished"

        def __del__(self):
            (tmp_path / "tidied").touch()

    handle = serve.run(Tidy.bind())
    calls = [handle.remote() for _ in range(12)]  # more than its replica is sent at once
    gate.waiters()
    (deleting := threading.Thread(target=serve.delete, args=["default"])).start()
    eventually(lambda: not serve.status()["apps"])
    gate.open()
    deleting.join()
    assert ({each.result() for each in calls}, (tmp_path / "tidied").exists()) == (
        {"finished"},
        True,
    )
    with pytest.raises(exceptions.DeploymentUnavailableError, match="no deployment Tidy"):
        handle.remote().result()


def test_replicas_follow_the_load_down_to_zero_and_back(gate):
    config = {"min_replicas": 0, "max_replicas": 3, "target_ongoing_requests": 1}
    config |= {"upscale_delay_s": 0, "downscale_delay_s": 0.1, "look_back_period_s": 0.2}
    handle = serve.run(Service.options(autoscaling_config=config, max_ongoing_requests=1).bind())
    eventually(lambda: not replicas("Service", None))
    calls = [handle.remote(gate.wait) for _ in range(9)]
    gate.waiters(3)
    assert len(replicas("Service", None)) == 3
    gate.open()
    assert [each.result() for each in calls] == [1] * 9
    eventually(lambda: not replicas("Service", None))
    assert handle.remote().result() == 1


@embedded_only
def test_replicas_hold_the_resources_that_they_ask_for():
    options = {"num_cpus": 0.5, "num_gpus": 1, "runtime_env": {"env_vars": {"COLOUR": "teal"}}}
    colour = serve.deployment(lambda: os.environ["COLOUR"], ray_actor_options=options)
    assert serve.run(colour.bind()).remote().result() == "teal"
    assert free_resources() == {"CPU": 1.5, "GPU": 1, "disk": 1}
    with pytest.raises(exceptions.DeploymentFailedError, match="need 3 GPU, and there is 2"):
        serve.run(colour.options(num_replicas=2).bind(), name="more")


def test_an_app_outlives_its_script_whose_next_run_restarts_only_what_was_edited(
    runtime, script, tmp_path
):
    program = """
        from headway import serve
        import words
        headway.init(address=sys.argv[1])
        {}
        import fastapi, pydantic
        api, LETTERS = fastapi.FastAPI(), {{"a", "b", "c"}}

        class Body(pydantic.BaseModel):
            text: str

        @serve.deployment
        @serve.ingress(api)
        class Stable:
            @api.post("/")
            def check(self, body: Body):
                return body.text in LETTERS and body.text in {{"x", "y", "z"}}

        @serve.deployment
        class Edited:
            def __init__(self, stable): pass
            def __call__(self):
                return headway.get(headway.remote(words.word).remote())

        serve.run(Edited.bind(Stable.bind()))
    """
    pids = []
    for word, comment in [("ebb", ""), ("flood", "\n")]:
        (tmp_path / "words.py").write_text(f"def word(): return {word!r}")
        deployer = script(program.format(comment), runtime.address)
        assert deployer.wait() == 0, deployer.stdout.read()
        assert serve.get_app_handle().remote().result() == word
        pids.append(replicas("Stable") + replicas("Edited"))
    assert (pids[1][0], pids[1][1] == pids[0][1]) == (pids[0][0], False)


def test_a_changed_enum_is_a_new_version():
    for value in ("old", "new"):
        mode = enum.Enum("Mode", {"ONLY": value})
        app = serve.deployment(lambda mode=mode: mode.ONLY.value).bind()
        assert serve.run(app).remote().result() == value


class Base:
    def __call__(self):
        return LOADED


LOADED = None


@serve.deployment
class Loader(Base):
    def __init__(self):
        global LOADED
        LOADED = "weights"

    def __call__(self):
        return super().__call__()


def test_a_deployment_shares_the_state_of_the_module_that_defines_it():
    assert serve.run(Loader.bind()).remote().result() == "weights"


@embedded_only
def test_a_name_in_the_place_of_blocking_is_refused():
    with pytest.raises(exceptions.InvalidRequest, match=r"blocking must be .* name=\.\.\."):
        serve.run(Service.bind(), "search")


@embedded_only
def test_only_the_main_thread_may_block():
    with ThreadPoolExecutor() as pool, pytest.raises(exceptions.InvalidRequest, match="main"):
        pool.submit(serve.run, Service.bind(), blocking=True).result()
