import asyncio
import textwrap
from contextlib import asynccontextmanager

import anyio
import numpy as np
import pytest
from fastapi import APIRouter, FastAPI, Request
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import PlainTextResponse, StreamingResponse
from pydantic import BaseModel

from headway import exceptions, serve
from tests.runtime.conftest import embedded_only

pytestmark = [embedded_only, pytest.mark.usefixtures("runtime")]


def test_routes_return_arrays_with_or_without_a_return_type(port, http):
    class Labels(BaseModel):  # pydantic keeps this function's variables, such as the client
        ids: object

    api = FastAPI()
    values = {"pairs": np.eye(2, dtype=int), "label": np.int64(3), "score": np.float32(0.5)}

    @api.get("/bare")
    def bare():
        return values

    @api.get("/dates")
    def dates():
        return [np.array(["2030-01-02"], f"datetime64[{unit}]") for unit in ("D", "ns")]

    @api.get("/typed")
    def typed() -> dict:
        return values

    @api.get("/model")
    def model() -> Labels:
        return Labels(ids=np.arange(2))

    serve.run(serve.deployment(serve.ingress(api)()).bind(), port=port)
    expected = {"pairs": [[1, 0], [0, 1]], "label": 3, "score": 0.5}
    assert [http.get("/bare").json(), http.get("/typed").json()] == [expected, expected]
    assert http.get("/model").json() == {"ids": [0, 1]}
    assert http.get("/dates").json() == [["2030-01-02"], ["2030-01-02T00:00:00"]]


def test_an_app_inside_middleware_keeps_its_lifespan_mounts_and_errors(port, http, tmp_path):
    @asynccontextmanager
    async def lifespan(app):
        async with anyio.create_task_group():  # it must end in the task that began it
            yield {"sign": "open"}
        (tmp_path / "closed").touch()

    api, mounted, router = FastAPI(lifespan=lifespan), FastAPI(), APIRouter()
    mounted.add_exception_handler(Exception, lambda *_: PlainTextResponse("its own", 500))
    api.mount("/mounted", mounted)

    @serve.deployment
    @serve.ingress(GZipMiddleware(api))
    class Shop:
        @mounted.get("/fails")
        def fails(self):
            raise KeyError

        @router.get("/sign")
        def sign(self, request: Request):
            return request.state.sign

        @api.get("/quiet")
        def quiet(self):
            async def events():
                yield await asyncio.Future()

            return StreamingResponse(events(), media_type="text/event-stream")

    api.include_router(router)
    serve.run(Shop.bind(), port=port)
    assert http.get("/sign").json() == "open"
    assert http.get("/mounted/fails").text == "its own"
    with http.stream("GET", "/quiet") as response:
        assert response.status_code == 200
    serve.shutdown()
    assert (tmp_path / "closed").exists()


def test_a_lifespan_that_raises_stops_the_start():
    @asynccontextmanager
    async def lifespan(app):
        yield {}["weights"]

    with pytest.raises(exceptions.DeploymentFailedError, match="KeyError: 'weights'"):
        serve.run(serve.deployment(serve.ingress(FastAPI(lifespan=lifespan))()).bind())


def test_apps_of_scripts_and_modules_keep_their_globals(runtime, script, tmp_path, port):
    (tmp_path / "connected.py").write_text(
        textwrap.dedent("""
        import sqlite3, fastapi
        from headway import serve
        api, database = fastapi.FastAPI(), sqlite3.connect(":memory:", check_same_thread=False)

        @serve.deployment
        @serve.ingress(api)
        class Connected:
            @api.get("/")
            def count(self):
                return database.execute("select 7").fetchone()
        """)
    )
    (tmp_path / "plain.py").write_text(
        textwrap.dedent("""
        import contextlib, fastapi

        @contextlib.asynccontextmanager
        async def lifespan(_):
            api.state.model = "loaded"
            yield

        api = fastapi.FastAPI(lifespan=lifespan)

        @api.get("/")
        def model(request: fastapi.Request):
            return request.app.state.model
        """)
    )
    program = """
        import concurrent.futures, contextvars, functools, connected, httpx, plain
        from typing import Annotated
        from fastapi import Depends, FastAPI, Query
        from headway import serve
        headway.init(address=sys.argv[1])
        api, pool = FastAPI(), concurrent.futures.ThreadPoolExecutor(1)
        user = contextvars.ContextVar("user", default="nobody")

        @functools.cache
        def limit(n: "Annotated[int, Query(gt=0)]"):
            return n

        @serve.deployment
        @serve.ingress(api)
        class Script:
            @api.get("/")
            def show(self, n: "Annotated[int, Depends(limit)]"):
                return [n, pool.submit(user.get).result()]

        bare = serve.deployment(serve.ingress(plain.api)())
        for name, each in {"a": Script, "b": connected.Connected, "c": bare}.items():
            serve.run(each.bind(), name=name, route_prefix=f"/{name}", port=int(sys.argv[2]))
            print("answer", httpx.get(f"http://127.0.0.1:{sys.argv[2]}/{name}/?n=2").text)
    """
    lines = script(program, runtime.address, str(port)).stdout.read().splitlines()
    answers = [line.removeprefix("answer ") for line in lines if line.startswith("answer ")]
    assert answers == ['[2,"nobody"]', "[7]", '"loaded"'], lines
