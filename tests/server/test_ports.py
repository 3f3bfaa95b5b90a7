"""What the ports of a running program offer."""

import asyncio
import os
import signal
import socket
from contextlib import suppress

import httpx
import psutil
import pytest
from starlette.requests import Request
from starlette.responses import StreamingResponse

from headway import serve
from headway.exceptions import HeadwayError
from headway.runtime.session import current_backend
from tests.deployments.conftest import http, port, runtime
from tests.runtime.conftest import embedded_only, eventually, script
from tests.server.process import PATIENCE, serving_all
from tests.server.wire import error_of

__all__ = ["http", "port", "runtime", "script"]


@embedded_only
def test_an_apps_streams_tell_proxies_not_to_buffer_them(runtime, port, http):
    @serve.deployment
    def lines(body):
        yield body

    @serve.deployment
    async def events(request: Request):
        if request.method == "GET":
            return "whole"
        return StreamingResponse(iter(["data: 1\n\n"]), media_type="text/event-stream")

    serve.run(lines.bind(), name="lines", route_prefix="/lines", port=port)
    serve.run(events.bind(), name="events", route_prefix="/events")
    replies = http.post("/lines", json=1), http.post("/events"), http.get("/events")
    assert [each.headers.get("x-accel-buffering") for each in replies] == ["no", "no", None]


@embedded_only
def test_a_deadline_holds_until_an_apps_reply_begins_though_it_is_frozen(runtime, port, http):
    @serve.deployment
    class Slow:
        async def __call__(self, body):
            yield f"{os.getpid()} "
            await asyncio.sleep(body)
            yield "end"

    @serve.deployment
    async def whole(request: Request):
        return os.getpid()

    serve.run(Slow.bind(), name="slow", route_prefix="/slow", port=port)
    serve.run(whole.bind(), name="whole", route_prefix="/whole")
    for path in ("/slow", "/whole"):
        pid = int(http.post(path, json=0).text.split()[0])
        os.kill(pid, signal.SIGSTOP)
        try:
            late = http.post(path, json=0, headers={"X-Timeout": "0.1"})
        finally:
            os.kill(pid, signal.SIGCONT)
        assert "before the app began" in error_of(late, 504)["message"]
    assert http.post("/slow", json=2, headers={"X-Timeout": "1.5"}).text.endswith(" end")


LAGGING = """
import threading
from headway import serve
from headway.deployments.routing.table_cache import RoutingTableCache

def follow_late(self, controller, follow=RoutingTableCache._follow):
    def later():
        with self.backend.loop:
            follow(self, controller)

    threading.Timer(0.5, later).start() if self.table.version else follow(self, controller)

RoutingTableCache._follow = follow_late
app = serve.deployment(lambda body: body, name="echo").bind()
"""
"""It is imported into the server, which then hears of each change as late as a busy one might."""

JOINING = """
import httpx
from headway import serve

def show(*paths):
    print(*(httpx.post(sys.argv[1] + path, json=4).status_code for path in paths))

headway.init(address=sys.argv[2])
double = serve.deployment(lambda body: 2 * body, name="double").bind()
for prefix in ("/a", "/b"):
    serve.run(double, name="double", route_prefix=prefix)
    show("/a", "/b")
serve.delete("double")
show("/b")
serve.shutdown()
show("/")
"""


def test_a_joined_programs_changes_show_on_the_servers_port_when_they_return(script, tmp_path):
    (tmp_path / "lagging.py").write_text(LAGGING)
    with serving_all("lagging:app", cwd=tmp_path) as server:
        said, _ = script(JOINING, server.url, server.address).communicate(timeout=PATIENCE)
    assert said.splitlines() == ["200 404", "404 200", "404", "404"]


@embedded_only
def test_a_port_that_is_taken_during_a_restart_costs_no_other_and_keeps_its_key(runtime, port):
    def status(at):
        with suppress(httpx.TransportError):
            return httpx.post(f"http://127.0.0.1:{at}", json=1).status_code

    app = serve.deployment(lambda body: body, name="echo").bind()
    serve.run(app, port=port, api_key="key")
    with socket.create_server(("127.0.0.1", 0)) as free:
        other = free.getsockname()[1]
    serve.run(app, port=other)
    with socket.socket() as rival:
        rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with current_backend().loop:  # so that the runtime cannot restart it yet
            children = psutil.Process().children(recursive=True)
            (gateway,) = [each for each in children if _listens(each, port)]
            gateway.kill()
            eventually(lambda: _takes(rival, port))
        assert eventually(lambda: status(other)) == 200
        with pytest.raises(HeadwayError, match="in use"):
            serve.run(app, port=port)
    assert eventually(lambda: status(port)) == 401


def _listens(process, port):
    with suppress(psutil.NoSuchProcess):
        return any(each.laddr.port == port for each in process.net_connections())


def _takes(rival, port):
    with suppress(OSError):
        rival.bind(("127.0.0.1", port))
        rival.listen()
        return True
