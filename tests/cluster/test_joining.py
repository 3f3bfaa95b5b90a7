import json
import os
import socket
import sys
import threading

import psutil
import pytest
import ray

import headway
from headway import serve
from headway.exceptions import InvalidRequest, RaySystemError
from headway.runtime.ray import internals
from headway.runtime.ray.local_node import is_running
from headway.runtime.ray.preflight import FAIR_LEASE_CONFIG, missing_settings
from tests.cluster.conftest import free_port
from tests.runtime.conftest import eventually


@pytest.fixture(params=["node", "client"])
def address(request, cluster):
    return cluster.address if request.param == "node" else cluster._head().client_address


def refusal(kind, *arguments, **options):
    with pytest.raises(kind) as caught:
        headway.init(*arguments, **options)
    assert "\n" not in str(caught.value)
    assert not headway.is_initialized()
    return str(caught.value)


def test_a_program_runs_the_code_that_it_ships(address, tmp_path):
    (tmp_path / "shipped.py").write_text("import os\nGREETING = os.environ['GREETING']")

    @headway.remote
    def greet():
        import shipped

        return shipped.GREETING

    @headway.remote
    class Shouter:
        def shout(self, text):
            return text.upper()

    headway.init(
        address, runtime_env={"working_dir": str(tmp_path), "env_vars": {"GREETING": "hi"}}
    )
    shouter, context = Shouter.options(name="loud").remote(), headway.get_runtime_context()
    assert headway.get(shouter.shout.remote(greet.remote())) == "HI"
    assert headway.util.list_named_actors() == ["loud"]
    tasks = {(task.name, task.state, task.job_id) for task in headway.util.state.list_tasks()}
    assert tasks == {
        (name, "FINISHED", context.get_job_id()) for name in ("greet", "Shouter.shout")
    }
    assert (context.runtime_env.env_vars(), headway.get_gpu_ids()) == ({"GREETING": "hi"}, [])
    assert headway.cluster_status()["usage"]["CPU"][1] == 2


def test_an_embedded_runtime_takes_variables_and_local_code_and_nothing_else(tmp_path):
    (tmp_path / "wheel.whl").touch()
    for key, value, problem in [
        ("pip", ["emoji"], 'needs backend="ray"'),
        ("working_dir", "s3://bucket/code.zip", "must be a local folder"),
        ("working_dir", tmp_path / "absent", "must be a local folder"),
        ("py_modules", str(tmp_path), "must be a list"),
        ("py_modules", [tmp_path / "wheel.whl"], "must be modules"),
    ]:
        assert f"{key} {problem}" in refusal(InvalidRequest, runtime_env={key: value})

    @headway.remote(runtime_env={"env_vars": {"OWN": "b"}})
    class Reader:
        def read(self):
            return os.environ["SHARED"] + os.environ["OWN"]

    headway.init(runtime_env={"env_vars": {"SHARED": "a"}})
    refs = [headway.remote(lambda: os.getenv("SHARED")).remote(), Reader.remote().read.remote()]
    assert (headway.get(refs), os.getenv("SHARED")) == (["a", "ab"], None)


def test_a_local_ray_keeps_to_loopback_and_ends_with_its_program(script, monkeypatch):
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", raising=False)
    program = script("""
        headway.init(backend="ray", num_cpus=1, resources={"disk": 3})
        print(headway.get(headway.remote(headway.cluster_resources).remote())["disk"])
        input()
    """)
    assert program.stdout.readline() == "3.0\n"
    family = [psutil.Process(program.pid), *psutil.Process(program.pid).children(recursive=True)]
    hosts = {each.laddr.ip for process in family for each in process.net_connections()}
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    program.kill()
    eventually(lambda: not any(is_running(process.pid) for process in family))


def test_auto_finds_a_ray_cluster(cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    assert headway.init("auto", backend="ray").address == cluster.address


def test_a_cluster_that_lacks_a_setting_gets_one_warning(cluster, monkeypatch, caplog):
    headway.init(cluster.address)
    headway.shutdown()
    assert caplog.messages == []
    monkeypatch.setattr(internals, "system_config", dict)
    for _ in range(2):
        headway.init(cluster.address)
        headway.shutdown()
    (warning,) = caplog.messages
    assert f"--system-config='{json.dumps(FAIR_LEASE_CONFIG)}'" in warning


def test_a_long_lease_counts_as_a_missing_setting():
    lease = "worker_lease_timeout_milliseconds"
    assert missing_settings(FAIR_LEASE_CONFIG | {lease: 500}) == {lease: 20}


def test_a_wrong_token_is_named(address, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    assert "token for the cluster" in refusal(RaySystemError, address)


def test_another_version_is_named(address, monkeypatch):
    theirs = ray.__version__
    monkeypatch.setattr(ray, "__version__", "1.2.3")
    message = refusal(RaySystemError, address)
    assert f"it runs Ray {theirs} " in message
    assert "this program has Ray 1.2.3 " in message


def test_a_machine_outside_the_cluster_is_told_of_the_client(cluster, monkeypatch):
    monkeypatch.setattr(internals, "local_node_ids", set)
    assert "ray://" in refusal(RaySystemError, cluster.address)


@pytest.mark.parametrize("scheme", ["", "ray://"])
def test_a_closed_port_is_named(scheme):
    address = f"{scheme}127.0.0.1:{free_port()}"
    assert f"no runtime answers at {address!r}" in refusal(RaySystemError, address)


def test_a_missing_extra_is_named(cluster, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "pip install '.[ray]'" in refusal(RaySystemError, backend="ray")
    assert "pip install '.[ray]'" in refusal(RaySystemError, cluster.address)


def test_a_setting_that_ray_lacks_is_named():
    assert "no_such=1" in refusal(RaySystemError, backend="ray", _system_config={"no_such": 1})


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"backend": "dask"}, "backend must be"),
        ({"address": 6379}, "address must be"),
        ({"address": "localhost"}, "HOST:PORT"),
        ({"address": "http://127.0.0.1:1"}, "HOST:PORT"),
        ({"address": "127.0.0.1:1", "backend": "embedded"}, "no embedded runtime"),
        ({"address": "127.0.0.1:1", "num_cpus": 2}, "num_cpus cannot be set"),
        ({"address": "127.0.0.1:1", "_system_config": {"a": 1}}, "_system_config cannot be set"),
        ({"_system_config": ["a"]}, "_system_config must be"),
    ],
    ids=str,
)
def test_wrong_options_are_refused(options, says):
    assert says in refusal(InvalidRequest, **options)


def test_a_web_server_is_not_taken_for_a_head():
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def answer():
            with listener.accept()[0] as sock:
                sock.recv(100)
                sock.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=answer).start()
        assert "web server" in refusal(RaySystemError, f"127.0.0.1:{listener.getsockname()[1]}")


def test_an_app_gets_nothing_of_the_environment_of_the_program_that_served_first(cluster, script):
    program = """
        from headway import serve
        headway.init(sys.argv[1], runtime_env={"env_vars": {"SECRET": "first"}})
        app = serve.deployment(lambda: os.environ.get("SECRET"), name="peek").bind()
        assert serve.run(app, name="first").remote().result() == "first"
    """
    first = script(program, cluster.address)
    assert first.wait() == 0, first.stdout.read()
    headway.init(cluster.address)
    app = serve.deployment(lambda: os.environ.get("SECRET"), name="peek").bind()
    assert serve.run(app).remote().result() is None
    serve.shutdown()


def test_a_result_that_arrives_as_a_program_leaves_is_dropped_quietly(cluster, gate, script):
    source = """
        import pathlib, ray

        @ray.remote(num_cpus=0)
        def late(gate):
            while not gate.exists():
                time.sleep(0.01)
            return [ray.put(1)]

        def disconnect(*arguments, at_once=ray._private.worker.disconnect):
            ray._private.worker.disconnect = at_once
            at_once(*arguments)
            gate.touch()
            print(type(result.exception()).__name__)

        headway.init(sys.argv[1])
        gate = pathlib.Path(sys.argv[2])
        result = late.remote(gate).future()
        ray._private.worker.disconnect = disconnect
        headway.shutdown()
        headway.init(sys.argv[1])
        print(headway.get(headway.remote(abs).remote(-2)))
    """
    program = script(source, cluster.address, gate.path)
    assert (program.communicate()[0], program.returncode) == ("RaySystemError\n2\n", 0)
