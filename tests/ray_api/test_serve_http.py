"""Deployments without an ingress, over HTTP."""

import os
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import BaseModel, Field
from starlette.responses import StreamingResponse

METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]


class Tide(BaseModel):
    high_water: int = Field(alias="highWater")


@dataclass
class Depth:
    metres: object


def test_a_handler_that_names_its_request_gets_it_and_may_return_any_value(serve, http):
    @serve.deployment
    class Values:
        async def __call__(self, req):
            import pandas as pd

            return {
                "echo": [req.method, req.url.path, (await req.body()).decode()],
                "query": req.query_params,
                "text": "café",
                "bytes": b"\x00\xff",
                "none": None,
                "numpy": [np.eye(2, dtype=int), np.float32(0.5), np.bool_(True), {np.int64(1): 2}],
                "objects": [Tide(highWater=3), Depth(np.int64(4)), SimpleNamespace(a=1), {5}],
                "pandas": [pd.DataFrame({"a": [1, 2]}), pd.Series({"x": 1})],
                "row": SimpleNamespace(id=1, _sa_instance_state=object()),
                "duration": timedelta(minutes=1),
                "response": StreamingResponse(iter("ab"), 202, {"x-tide": "ebb"}),
            }[req.query_params["give"]]

    def get(kind):
        return http.get("/values", params={"give": kind})

    serve.run(Values.bind(), route_prefix="/values")
    for method in METHODS:
        echo = http.request(method, "/values/a/b?give=echo", content="not JSON")
        assert echo.json() == [method, "/values/a/b", "not JSON"]
    assert get("query").json() == {"give": "query"}
    assert get("text").text == "café"
    assert get("text").headers["content-type"] == "text/plain; charset=utf-8"
    assert get("bytes").content == b"\x00\xff"
    assert (get("none").status_code, get("none").content) == (200, b"")
    assert get("numpy").json() == [[[1, 0], [0, 1]], 0.5, True, {"1": 2}]
    assert get("objects").json() == [{"highWater": 3}, {"metres": 4}, {"a": 1}, [5]]
    assert get("pandas").json() == [[{"a": 1}, {"a": 2}], {"x": 1}]
    assert get("row").json() == {"id": 1}
    assert get("duration").json() == 60
    response = get("response")
    assert (response.status_code, response.headers["x-tide"], response.text) == (202, "ebb", "ab")
    assert get("a missing key").status_code == 500


def test_the_longest_prefix_answers_and_a_handler_needs_no_parameter(serve, http):
    @serve.deployment
    def outer():
        return "outer"

    @serve.deployment
    def inner(http_request):
        return "in" + http_request.method

    serve.run(outer.bind(), name="outer", route_prefix="/a")
    serve.run(inner.bind(), name="inner", route_prefix="/a/b")
    assert {http.request(method, "/a", content="x").text for method in METHODS} == {"outer"}
    answers = [http.get(path).text for path in ("/a/", "/a/bc", "/a/b", "/a/b/c")]
    assert answers == ["outer", "outer", "inGET", "inGET"]
    assert http.get("/ab").status_code == 404
    assert http.get("/-/routes").json() == {"/a": "outer", "/a/b": "inner"}
    assert http.get("/-/healthz").text == "success"
    for prefix in ("/{id}", "/a}", "/c/", "c", ""):
        with pytest.raises(ValueError, match="route_prefix"):
            serve.run(outer.bind(), name="refused", route_prefix=prefix)


def test_running_an_unchanged_app_again_gives_new_replicas(serve, http):
    @serve.deployment
    class Process:
        def __call__(self):
            return os.getpid()

    app, pids = Process.bind(), []
    for _ in range(3):
        pids.append(serve.run(app).remote().result())
        assert http.get("/").json() == pids[-1]
    assert len(set(pids)) == 3


def test_a_header_names_the_multiplexed_model(serve, http):
    @serve.deployment
    class Models:
        @serve.multiplexed(max_num_models_per_replica=2)
        async def load(self, model_id):
            return model_id.upper()

        async def __call__(self, request):
            model_id = serve.get_multiplexed_model_id()
            return await self.load(model_id) if model_id else "none"

    serve.run(Models.bind())
    headers = [{"serve_multiplexed_model_id": "a"}, {"Serve-Multiplexed-Model-Id": "b"}, {}]
    assert [http.get("/", headers=each).text for each in headers] == ["A", "B", "none"]
