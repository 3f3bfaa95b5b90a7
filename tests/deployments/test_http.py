import asyncio
import os
import signal
from contextlib import asynccontextmanager

import numpy as np
import psutil
import pytest
from fastapi import APIRouter, BackgroundTasks, FastAPI, HTTPException, Request, UploadFile
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

import headway
from headway import serve
from headway.deployments.control import apps
from tests.deployments.conftest import replicas
from tests.runtime.conftest import embedded_only, eventually

pytestmark = pytest.mark.usefixtures("runtime")


class Order(BaseModel):
    count: int


@serve.deployment
def urgency_of(body=None):
    return headway.current_urgency().priority, body


def shop(folder):
    @asynccontextmanager
    async def lifespan(app):
        yield {"sign": "open"}
        (folder / "closed").touch()

    api, extra = FastAPI(lifespan=lifespan), APIRouter()

    @serve.deployment(priority="interactive")
    @serve.ingress(api)
    class Shop:
        def __init__(self, back):
            self.back, self.price = back, 3

        @api.post("/orders/{item}", status_code=201)
        def order(self, item: str, order: Order, request: Request) -> dict:
            if order.count < 0:
                raise HTTPException(409, "no returns")
            return {item: self.price / order.count, "sign": request.state.sign}

        @api.post("/upload")
        async def upload(self, file: UploadFile, later: BackgroundTasks):
            later.add_task(asyncio.sleep, 0.05)
            later.add_task((folder / "filed").touch)
            return len(await file.read())

        @extra.get("/urgency")
        async def urgency(self):
            return (await self.back.remote())[0]

        @api.get("/feed")
        async def feed(self):
            async def lines():
                try:
                    yield "first\n"
                    await asyncio.Event().wait()
                finally:
                    (folder / "left").touch()

            return StreamingResponse(lines())

    api.include_router(extra, prefix="/extra")
    return Shop.bind(urgency_of.bind())


def test_a_fastapi_app_answers_under_its_prefix(port, http, tmp_path, capfd):
    handle = serve.run(shop(tmp_path), route_prefix="/shop", port=port)
    ordered = http.post("/shop/orders/caf%C3%A9", json={"count": 2})
    assert (ordered.status_code, ordered.json()) == (201, {"café": 1.5, "sign": "open"})
    statuses = [http.post("/shop/orders/a", json={"count": n}).status_code for n in (-1, "x", 0)]
    assert statuses == [409, 422, 500]
    assert "division" not in http.post("/shop/orders/a", json={"count": 0}).text
    eventually(lambda: "ZeroDivisionError" in capfd.readouterr().err)
    assert "/orders/{item}" in http.get("/shop/openapi.json").json()["paths"]
    assert http.get("/shopping").status_code == 404
    assert handle.urgency.remote().result() == 0

    assert http.post("/shop/upload", files={"file": bytes(20 * 10**6)}).json() == 20 * 10**6
    eventually((tmp_path / "filed").exists)
    serve.shutdown()
    assert (tmp_path / "closed").exists()


def test_headers_win_over_the_deployments_priority(port, http, tmp_path):
    serve.run(shop(tmp_path), port=port)
    assert http.get("/extra/urgency").json() == -10
    assert http.get("/extra/urgency", headers={"X-Priority": "bulk"}).json() == 10
    assert http.get("/extra/urgency", headers={"X-Priority": "soon"}).status_code == 400
    assert http.get("/extra/urgency", headers={"X-Timeout": "0"}).status_code == 504
    with pytest.raises(ValueError, match="is open without keys"):
        serve.run(shop(tmp_path), port=port, api_key="late")


def test_a_port_keeps_its_keys_until_it_is_given_others(port, http, tmp_path):
    def statuses():
        return [http.post("/", headers={"x-api-key": key}).status_code for key in ("", "a", "b")]

    (keys := tmp_path / "keys.toml").write_text('keys = [{key = "b", tenant = "t", priority = 3}]')
    serve.run(urgency_of.bind(), port=port, api_key="a")
    serve.run(urgency_of.bind(), port=port)
    assert statuses() == [401, 200, 401]
    serve.run(urgency_of.bind(), port=port, keys=keys)
    assert statuses() == [401, 401, 200]
    assert http.post("/", headers={"x-api-key": "b"}).json() == [3, None]
    with pytest.raises(ValueError, match="give port too"):
        serve.run(urgency_of.bind(), api_key="a")


def test_a_reply_streams_and_a_client_that_leaves_cancels_it(port, http, tmp_path):
    serve.run(shop(tmp_path), port=port)
    with http.stream("GET", "/feed") as response:
        assert next(response.iter_lines()) == "first"
    eventually((tmp_path / "left").exists)


def test_roots_without_an_ingress(port, http):
    @serve.deployment
    class Classic:
        async def __call__(self, request: Request):
            return f"{request.method} {request.query_params['q']}"

    @serve.deployment(route_prefix="/count")
    def count(body):
        yield from np.arange(body["to"])

    serve.run(urgency_of.bind(), port=port)
    serve.run(urgency_of.bind(serve.InputNode()["key"]), name="graph")
    serve.run(Classic.bind(), name="classic")
    serve.run(count.bind(), name="counting")
    assert http.post("/", json={"a": [1]}).json() == [0, {"a": [1]}]
    assert http.post("/graph", json={"key": "v"}).json() == [0, "v"]
    assert http.get("/classic?q=tides").text == "GET tides"
    assert http.post("/count", json={"to": 3}).text == "0\n1\n2\n"
    assert [http.get("/").status_code, http.post("/", content="{").status_code] == [405, 400]
    with pytest.raises(ValueError, match="'counting' has the route_prefix /count"):
        serve.run(count.bind(), name="rival")
    serve.delete("classic")
    assert http.get("/classic").status_code == 404


def test_health_follows_the_replicas_and_the_port_is_on_loopback(port, http, gate):
    @serve.deployment
    class Slow:
        def __init__(self):
            gate.wait()

    gate.open()
    serve.run(Slow.bind(), port=port)
    listening = [c for c in psutil.net_connections() if c.laddr and c.laddr.port == port]
    assert {c.laddr.ip for c in listening} == {"127.0.0.1"}
    assert http.get("/health").status_code == 200
    assert http.get("/status").json()["deployments"] == serve.status()["deployments"]
    gate.path.unlink()
    os.kill(*replicas("Slow"), signal.SIGKILL)
    eventually(lambda: http.get("/health").status_code == 503)
    gate.open()
    eventually(lambda: http.get("/health").status_code == 200)


@embedded_only
def test_only_a_bare_parameter_named_like_a_request_gets_one(port, http):
    def typed(request: dict):
        return request

    def optional(given: Request | None):
        yield from given.method

    for function in (typed, optional, lambda requests: requests):
        serve.run(serve.deployment(function).bind(), port=port)
        expected = "POST" if function is optional else '{"a":1}'
        assert http.post("/", json={"a": 1}).text == expected


@embedded_only
def test_rays_probe_needs_no_key_and_its_list_of_apps_an_admins(port, http, tmp_path):
    (keys := tmp_path / "keys.toml").write_text('keys = [{key = "k", tenant = "t"}]')
    serve.run(urgency_of.bind(), port=port, keys=keys)
    assert http.get("/-/healthz").status_code == 200
    statuses = [http.get("/-/routes", headers={"x-api-key": key}).status_code for key in "xk"]
    assert statuses == [401, 403]


def test_an_unchanged_app_keeps_its_replicas_if_new_ones_have_no_room(caplog):
    whole_machine = {"num_cpus": headway.cluster_resources()["CPU"]}
    app = urgency_of.options(ray_actor_options=whole_machine).bind()
    serve.run(app)
    eventually(lambda: not headway.available_resources().get("CPU"))
    before = replicas("urgency_of")
    serve.run(app)
    assert replicas("urgency_of") == before
    assert "no CPU is free" in caplog.text


@embedded_only
def test_a_new_prefix_or_logging_config_keeps_the_replicas_and_so_does_the_command():
    serve.run(app := urgency_of.bind())
    before = replicas("urgency_of")
    apps.finish(apps.begin_deploy(apps.prepare(app, "default")[0]))  # as `headway serve` does
    serve.run(app, route_prefix="/moved")
    serve.run(app, route_prefix="/moved", logging_config={"log_level": "ERROR"})
    assert replicas("urgency_of") == before
