"""FastAPI apps and other ASGI apps as a deployment's ingress."""

from contextlib import asynccontextmanager
from typing import Annotated

import pytest
from fastapi import (
    APIRouter,
    BackgroundTasks,
    Cookie,
    Depends,
    FastAPI,
    Form,
    Request,
    Response,
    UploadFile,
    WebSocket,
    WebSocketDisconnect,
)
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.runtime.conftest import eventually


def test_deployments_that_share_an_app_each_answer_their_own_routes(serve, http):
    api = FastAPI()

    @api.get("/shared")
    def shared():
        return "shared"

    class Base:
        @api.get("/inherited")
        def inherited(self):
            return self.word

    @serve.deployment
    @serve.ingress(api)
    class First(Base):
        word = "first"

        @api.get("/")
        def root(self):
            return self.word

        @api.post("/")
        def root(self):  # noqa: F811 (FastAPI needs no name)
            return "posted"

    @serve.deployment
    @serve.ingress(api)
    class Second:
        @api.get("/")
        def root(self):
            return "second"

    serve.run(First.bind(), name="first", route_prefix="/first")
    serve.run(Second.bind(), name="second", route_prefix="/second")
    paths = ["/first/", "/second/", "/first/inherited", "/first/shared", "/second/shared"]
    answers = [http.get(path).json() for path in paths]
    assert answers == ["first", "second", "first", "shared", "shared"]
    assert http.post("/first/").json() == "posted"
    assert http.get("/second/inherited").status_code == 404


def test_an_app_works_as_it_does_under_uvicorn(serve, http, tmp_path):
    @asynccontextmanager
    async def lifespan(app):
        app.state.sign = "open"
        yield

    def user():
        return "real"

    api, router, mounted = FastAPI(lifespan=lifespan), APIRouter(), FastAPI()
    api.dependency_overrides[user] = lambda: "stand-in"
    (tmp_path / "page.txt").write_text("static")

    @api.middleware("http")
    async def stamp(request, call_next):
        response = await call_next(request)
        response.headers["x-stamp"] = "yes"
        return response

    @api.exception_handler(KeyError)
    def missing(request, error):
        return JSONResponse("no such key", 418)

    @router.get("/who/{id}")
    def who(id: int, request: Request, name: Annotated[str, Depends(user)]):
        link = request.url_for("who", id=id + 1).path
        return [name, request.app.state.sign, request.client.host, link]

    @mounted.get("/root")
    def root(request: Request):
        return request.scope["root_path"]

    api.include_router(router, prefix="/users")
    api.mount("/mounted", mounted)
    api.mount("/files", StaticFiles(directory=tmp_path))

    @serve.deployment
    @serve.ingress(api)
    class Shop:
        @api.get("/hours")
        def hours(self):
            return [9, 17]

        @api.post("/form")
        async def form(self, file: UploadFile, note: Annotated[str, Form()], out: Response):
            out.set_cookie("a", note)
            out.set_cookie("b", (await file.read()).decode())

        @api.get("/cookies")
        def cookies(self, a: Annotated[str, Cookie()], b: Annotated[str, Cookie()]):
            return a + b

        @api.put("/chunks")
        async def chunks(self, request: Request, later: BackgroundTasks):
            later.add_task((tmp_path / "done").touch)
            return sum([len(chunk) async for chunk in request.stream()])

        @api.get("/fails")
        def fails(self):
            raise KeyError

    serve.run(Shop.bind(), route_prefix="/shop")
    found = http.get("/shop/users/who/1")
    assert found.json() == ["stand-in", "open", "127.0.0.1", "/shop/users/who/2"]
    assert found.headers["x-stamp"] == "yes"
    assert http.get("/shop/hours").json() == [9, 17]
    http.post("/shop/form", data={"note": "ebb"}, files={"file": b"tide"})
    assert http.get("/shop/cookies").json() == "ebbtide"
    assert http.put("/shop/chunks", content=iter([b"ab", b"cde"])).json() == 5
    eventually((tmp_path / "done").exists)
    assert http.get("/shop/fails").status_code == 418
    assert http.get("/shop/mounted/root").json() == "/shop/mounted"
    assert http.get("/shop/files/page.txt").text == "static"
    assert http.head("/shop/files/page.txt").headers["content-length"] == "6"
    assert http.get("/shop/hours/").headers["location"] == str(http.base_url.join("/shop/hours"))
    assert "/shop/openapi.json" in http.get("/shop/docs").text
    assert "parameters" not in http.get("/shop/openapi.json").json()["paths"]["/hours"]["get"]
    assert http.options("/shop/hours").status_code == 405


def test_an_app_may_come_without_a_class_or_from_the_instance(serve, http):
    def build():
        api = FastAPI()
        api.get("/")(lambda: "built")
        return api

    @serve.deployment
    @serve.ingress()
    class Late:
        def __init__(self, word):
            self.word = word

        def __serve_build_asgi_app__(self):
            api = FastAPI()
            api.get("/")(lambda: self.word)
            return api

    serve.run(serve.deployment(serve.ingress(build)()).bind(), name="a", route_prefix="/a")
    serve.run(Late.bind("late"), name="b", route_prefix="/b")
    assert [http.get("/a/").json(), http.get("/b/").json()] == ["built", "late"]
    with pytest.raises(ValueError, match="__serve_build_asgi_app__"):
        serve.ingress()(type("Bare", (), {}))


def test_a_websocket_carries_messages_and_closes_from_either_end(serve, http, tmp_path):
    api = FastAPI()

    @serve.deployment
    @serve.ingress(api)
    class Chat:
        @api.websocket("/rooms/{room}")
        async def talk(self, socket: WebSocket, room: str, name: str):
            await socket.accept(subprotocol=socket.scope["subprotocols"][-1])
            await socket.send_json([room, name])
            try:
                await socket.send_bytes((await socket.receive_bytes())[::-1])
                while (text := await socket.receive_text()) != "bye":
                    await socket.send_text(text.upper())
                await socket.close(4000, "so long")
            except WebSocketDisconnect as closed:
                (tmp_path / f"left-{closed.code}").touch()

        @api.websocket("/private")
        async def refuse(self, socket: WebSocket):
            await socket.close()

    def join():
        return connect(f"{url}/rooms/deck?name=ada", subprotocols=["v1", "v2"])

    serve.run(Chat.bind(), route_prefix="/chat")
    url = f"ws://127.0.0.1:{http.base_url.port}/chat"
    with join() as socket:
        assert (socket.subprotocol, socket.recv()) == ("v2", '["deck","ada"]')
        socket.send(b"abc")
        assert socket.recv() == b"cba"
        for word in ("ebb", "flood", "bye"):
            socket.send(word)
        assert [socket.recv(), socket.recv()] == ["EBB", "FLOOD"]
        with pytest.raises(ConnectionClosed):
            socket.recv()
        assert (socket.close_code, socket.close_reason) == (4000, "so long")
    with join() as socket:
        socket.recv()
        socket.close(4001)
    eventually((tmp_path / "left-4001").exists)
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"{url}/private")
