"""Where `serve.start`, `serve.status` and `logging_config` go beyond Ray Serve, or differ."""

import asyncio
import json
import logging
import socket

import httpx
import pytest

from headway import serve
from headway.deployments.control import history
from headway.exceptions import HeadwayError, InvalidRequest
from tests.runtime.conftest import embedded_only, eventually, output

pytestmark = [embedded_only, pytest.mark.usefixtures("runtime")]


@serve.deployment
class Shop:
    async def __call__(self, body=None):
        if body == "stall":
            await asyncio.Event().wait()
        return logging.getLogger("ray.serve").level


def test_only_start_or_a_port_opens_one_and_shutdown_closes_it(port, http):
    serve.start(proxy_location="Disabled", http_options={"port": port})
    serve.start(http_options={"host": None, "port": port})
    serve.run(Shop.bind())
    assert serve.status().proxies == {}
    with socket.create_server(("127.0.0.1", port)), pytest.raises(HeadwayError, match="in use"):
        serve.start(http_options={"port": port})
    serve.start(http_options={"port": str(port), "request_timeout_s": 0.1})
    assert http.post("/", json="stall").status_code == 504
    asyncio.run(serve.shutdown_async())
    assert (serve.status().proxies, serve.status().applications) == ({}, {})
    with pytest.raises(httpx.ConnectError):
        http.get("/health")
    serve.start(http_options={"port": port})
    assert http.get("/health").status_code == 200


def test_start_opens_no_second_port_beside_one_that_has_a_key(port, http, caplog):
    serve.run(Shop.bind(), port=port, api_key="secret")
    with socket.create_server(("127.0.0.1", 0)) as taken:  # which it could not open
        serve.start(http_options={"port": taken.getsockname()[1]})
    assert "has ignored its http_options" in caplog.text
    assert http.post("/").status_code == 401


def test_what_headway_lacks_is_refused_by_name():
    for call, name in [
        (lambda: serve.start(grpc_options={"port": 9000}), "grpc_options"),
        (lambda: serve.start(http_options={"root_path": "/api"}), "root_path"),
        (lambda: serve.start(http_options={"ssl_keyfile": "key.pem"}), "ssl_keyfile"),
        (lambda: serve.start(http_options={"port": 0}), "port"),
        (lambda: serve.start({"port": 8000}), "proxy_location"),
        (lambda: serve.run(Shop.bind(), external_scaler_enabled=True), "external_scaler_enabled"),
        (lambda: serve.run_many([serve.RunTarget(Shop.bind())] * 2), "named 'default'"),
        (lambda: Shop.options(placement_group_bundles=[{"CPU": 1}]), "placement_group_bundles"),
        (lambda: Shop.options(autoscaling_config={"policy": {"policy_function": "a:b"}}), "policy"),
    ]:
        with pytest.raises(InvalidRequest, match=name):
            call()
    assert serve.status().applications == {}


def test_a_logging_config_changes_in_place_and_the_nearest_one_wins():
    serve.start(proxy_location="Disabled", logging_config={"log_level": "ERROR"})
    assert serve.run(Shop.bind()).remote().result() == logging.ERROR
    before = serve.status()["deployments"]
    own = Shop.options(logging_config=serve.schema.LoggingConfig(log_level="DEBUG"))
    assert serve.run(own.bind(), logging_config={}).remote().result() == logging.DEBUG
    assert serve.status()["deployments"] == before
    serve.shutdown()
    assert serve.run(Shop.bind()).remote().result() == logging.INFO


def test_a_scripts_replica_logs_once_to_standard_error(script):
    source = """
        import logging
        from headway import serve
        logging.basicConfig(level=logging.WARNING)
        sell = serve.deployment(lambda: logging.getLogger("ray.serve").info("sold"), name="sell")
        serve.run(sell.bind()).remote().result()
    """
    (line,) = output(script(source))
    assert (" application=default deployment=sell " in line, line[-6:]) == (True, ": sold")


def test_the_status_is_still_a_dict_and_shows_a_failed_update_beside_the_old_version():
    handle = serve.run(Shop.bind())
    broken = serve.deployment(
        type("Shop", (), {"__init__": lambda self: 1 / 0}), max_constructor_retry_count=1
    )
    with pytest.raises(RuntimeError):
        serve.run(broken.bind())
    status = serve.status()
    assert json.loads(json.dumps(status)) == status
    app = status.applications["default"]
    assert (app.status, app.deployments["Shop"].replica_states) == ("DEPLOY_FAILED", {"RUNNING": 1})
    assert ("ZeroDivisionError" in app.message, handle.remote().result()) == (True, logging.INFO)
    serve.run(Shop.bind())
    assert serve.status().applications["default"].status == "RUNNING"


def test_the_status_shows_scaling(gate):
    @serve.deployment(
        autoscaling_config={"max_replicas": 2, "target_ongoing_requests": 1, "upscale_delay_s": 0}
    )
    class Busy(Shop.func_or_class):
        def __init__(self):
            if serve.get_replica_context().rank.rank:
                gate.wait()

    def state():
        busy = serve.status().applications["default"].deployments["Busy"]
        return busy.status, busy.status_trigger, busy.replica_states

    handle = serve.run(Busy.bind())
    calls = [handle.remote("stall") for _ in range(4)]
    gate.waiters()
    assert state() == ("UPSCALING", "AUTOSCALING", {"RUNNING": 1, "STARTING": 1})
    gate.open()
    eventually(lambda: state() == ("HEALTHY", "UPSCALE_COMPLETED", {"RUNNING": 2}))
    for call in calls:
        call.cancel()


def test_a_prefix_in_use_is_refused_even_without_waiting():
    serve.run(Shop.bind())
    with pytest.raises(InvalidRequest, match="has the route_prefix"):
        serve.run_many([serve.RunTarget(Shop.bind(), "b", "/")], False, False, False)


def test_only_the_latest_apps_that_never_started_are_remembered():
    record = history.DeployHistory()
    for name in map(str, range(history.FAILURES_KEPT + 2)):
        record.begin(name)
        record.fail(name, "broken", [], running={"0"})
    assert record.apps == ["0", *map(str, range(2, history.FAILURES_KEPT + 2))]
