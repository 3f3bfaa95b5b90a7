"""Starting Serve, and running, inspecting and deleting apps."""

import time

import pytest

from tests.runtime.conftest import eventually

NO_CPU = {"num_cpus": 0}


def test_start_opens_a_port_before_any_app_and_may_be_called_again(serve, http):
    assert http.get("/nothing").status_code == 404
    serve.start()
    serve.start(http_options=serve.HTTPOptions(port=http.base_url.port))
    assert http.get("/nothing").status_code == 404
    assert list(serve.status().proxies.values()) == ["HEALTHY"]


def test_status_follows_an_app_from_its_start_to_its_deletion(serve, load, gate, tmp_path):
    schema, ill = load("serve.schema"), tmp_path / "ill"

    @serve.deployment(ray_actor_options=NO_CPU, health_check_period_s=0.1)
    class Shop:
        def __init__(self):
            gate.wait()

        def check_health(self):
            assert not ill.exists(), "out of stock"

        def __call__(self):
            return "open"

    def shop():
        return serve.status().applications["shop"]

    targets = [serve.RunTarget(Shop.bind(), "shop", None)]
    (handle,) = serve.run_many(targets, wait_for_applications_running=False)
    early = handle.remote()
    gate.waiters()
    assert shop().status == schema.ApplicationStatus.DEPLOYING
    starting = shop().deployments["Shop"]
    assert (starting.status, starting.replica_states) == ("UPDATING", {"STARTING": 1})
    gate.open()
    assert early.result() == "open"
    eventually(lambda: shop().status == "RUNNING")
    running = shop().deployments["Shop"]
    assert (running.status, running.status_trigger) == ("HEALTHY", "CONFIG_UPDATE_COMPLETED")
    assert (running.replica_states, running.message, shop().message) == ({"RUNNING": 1}, "", "")
    assert 0 < shop().last_deployed_time_s <= time.time()
    assert isinstance(serve.status(), schema.ServeStatus)

    ill.touch()
    eventually(lambda: shop().status == schema.ApplicationStatus.UNHEALTHY)
    assert shop().deployments["Shop"].status == schema.DeploymentStatus.UNHEALTHY
    ill.unlink()
    eventually(lambda: shop().status == "RUNNING")
    serve.delete("shop")
    assert serve.status().applications == {}


@pytest.mark.parametrize("fault", ["constructor", "reconfigure"])
def test_an_app_that_cannot_start_raises_and_stays_in_the_status(serve, fault):
    @serve.deployment(ray_actor_options=NO_CPU, user_config=1, max_constructor_retry_count=1)
    class Broken:
        def __init__(self):
            assert fault != "constructor", "no such index"

        def reconfigure(self, config):
            assert fault != "reconfigure", "no such index"

    with pytest.raises(RuntimeError, match="Broken"):
        serve.run(Broken.bind())
    app = serve.status().applications["default"]
    assert app.status == app.deployments["Broken"].status == "DEPLOY_FAILED"
    assert "no such index" in app.deployments["Broken"].message
    serve.delete("default")
    assert serve.status().applications == {}


def test_a_constructor_that_fails_once_is_tried_again(serve, tmp_path):
    @serve.deployment(ray_actor_options=NO_CPU)
    class Flaky:
        def __init__(self):
            if not (tmp_path / "tried").exists():
                (tmp_path / "tried").touch()
                raise ConnectionError

        def __call__(self):
            return "up"

    assert serve.run(Flaky.bind()).remote().result() == "up"


def test_run_many_starts_apps_side_by_side(serve, load, gate):
    @serve.deployment(ray_actor_options=NO_CPU)
    class Meeting:
        def __init__(self):
            gate.open()
            gate.wait()
            gate.waiters(2)

        def __call__(self):
            return serve.get_replica_context().app_name

    handles = serve.run_many([serve.RunTarget(Meeting.bind(), name, f"/{name}") for name in "ab"])
    assert [handle.remote().result() for handle in handles] == ["a", "b"]
    assert serve.get_app_handle("b").remote().result() == "b"
    assert serve.get_deployment_handle("Meeting", "a").remote().result() == "a"

    refused = load("serve.exceptions").RayServeException
    for mistake, error in [
        (lambda: serve.get_app_handle("c"), refused),
        (lambda: serve.get_deployment_handle("Meeting"), refused),
        (lambda: serve.get_deployment_handle("Party", "a"), KeyError),
        (lambda: serve.run(Meeting.bind(), name="c", route_prefix="/a"), refused),
        (lambda: serve.run(Meeting.bind(), name="c", route_prefix="c"), ValueError),
        (lambda: serve.run(Meeting.bind(), name=""), refused),
        (lambda: serve.run(Meeting.bind(), name=7), TypeError),
        (lambda: serve.run(Meeting.bind(), colour="red"), TypeError),
        (lambda: serve.run(Meeting), TypeError),
        (lambda: serve.run_many([]), ValueError),
        (serve.get_replica_context, refused),
    ]:
        with pytest.raises(error):
            mistake()
    serve.delete("c")
    assert sorted(serve.status().applications) == ["a", "b"]
