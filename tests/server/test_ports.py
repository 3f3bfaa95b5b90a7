"""What the ports of a running program offer."""

from starlette.requests import Request
from starlette.responses import StreamingResponse

from headway import serve
from tests.deployments.conftest import http, port, runtime
from tests.runtime.conftest import embedded_only

__all__ = ["http", "port", "runtime"]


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
