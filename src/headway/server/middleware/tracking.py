"""Gives each request an id, a span and a line in the log."""

import logging
import re
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from http import HTTPMethod, HTTPStatus
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headway.server.keys import PRINCIPAL_KEY
from headway.server.middleware.auth import Access, access_to
from headway.server.request import RESPONSE_STARTS
from headway.telemetry import tracing
from headway.urgency import Origin, Urgency, adopt_urgency

if TYPE_CHECKING:
    from headway.telemetry.spans import Span

logger = logging.getLogger("headway.requests")

REQUEST_ID = b"x-request-id"
_PLAIN_ID = re.compile(rb"[\w.:-]{1,128}")
_TRACE_HEADERS = (b"traceparent", b"tracestate")
_TIMING = re.compile(rb"\b(queue|device|compute);dur=(\d+(?:\.\d+)?)")
_RECORD_KEY = "headway.request"


def new_request_id() -> bytes:
    return b"req_" + secrets.token_hex(12).encode()


@dataclass(slots=True)
class _RequestRecord:
    """What the log and the span say of a request. Its path and query may be a prompt, so only its
    route's template is ever recorded."""

    origin: Origin
    arrived: float = field(default_factory=time.monotonic)
    urgency: Urgency | None = None
    """None if the request submitted no work, or was refused first."""
    status: int | None = None

    def log(self, scope: Scope) -> None:
        milliseconds = round((time.monotonic() - self.arrived) * 1e3, 1)
        fields: dict[str, object] = {"status": self.status, "duration_ms": milliseconds}
        if self.urgency:
            fields |= {"priority": self.urgency.priority, "tenant": self.urgency.tenant}
        elif principal := scope.get(PRINCIPAL_KEY):
            fields["tenant"] = principal.tenant
        method, route = _method_and_route(scope)
        logger.debug("%s %s", method, route or "(no route)", extra=fields)

    def end_span(self, span: "Span", scope: Scope, failure: BaseException | None) -> None:
        method, route = _method_and_route(scope)
        span.inner.update_name(f"{method} {route}".rstrip())
        id = self.origin.request_id or ""
        span.set({"http.request.method": method, "headway.request_id": id})
        if route:
            span.set({"http.route": route})
        if self.urgency:
            span.describe(self.urgency)
        if self.status:
            span.set({"http.response.status_code": self.status})
        if failure or (self.status or 0) >= 500:
            span.fail(failure or str(self.status))
        elif self.status is None:
            span.set({"headway.cancelled": True})
        span.end()


def set_request_urgency(scope: Scope, urgency: Urgency) -> None:
    """Work that this asyncio task submits from now on has this urgency and the request's id."""
    if record := scope.get(_RECORD_KEY):
        urgency = record.urgency = replace(urgency, origin=record.origin)
    adopt_urgency(urgency)


@dataclass
class TrackRequests:
    """The outermost middleware, so that every response has the id, whichever layer sends it."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
            return
        given = next((value for name, value in scope["headers"] if name == REQUEST_ID), b"")
        id = given if _PLAIN_ID.fullmatch(given) else new_request_id()
        scope["headers"] = _with_id(scope["headers"], id)  # for users' apps to read
        # Probes, scrapes and the dashboard would crowd out the rest, so they get only an id.
        is_polled = access_to(scope["path"]) is not Access.ANY_KEY
        collector = None if is_polled else tracing.current_collector()
        span = tracing.begin_request(collector, _trace_headers(scope)) if collector else None
        urgency = tracing.propagate(Urgency(origin=Origin(id.decode(), collector)))
        assert urgency.origin
        record = scope[_RECORD_KEY] = _RequestRecord(urgency.origin)
        adopt_urgency(urgency)  # never reset: uvicorn logs a failure after this has returned

        async def send_with_id(message: Message) -> None:
            if message["type"] in RESPONSE_STARTS:
                record.status = message.get("status", HTTPStatus.SWITCHING_PROTOCOLS.value)
                message = {**message, "headers": _with_id(message.get("headers", ()), id)}
                if span:
                    span.set(_timings(message["headers"]))
            await send(message)

        failure: BaseException | None = None
        try:
            await self.app(scope, receive, send_with_id)
        except BaseException as error:
            failure = error
            raise
        finally:
            if not is_polled and logger.isEnabledFor(logging.DEBUG):
                record.log(scope)
            if span:
                record.end_span(span, scope, failure)


def _with_id(headers: Iterable[tuple[bytes, bytes]], id: bytes) -> list[tuple[bytes, bytes]]:
    return [*(pair for pair in headers if pair[0].lower() != REQUEST_ID), (REQUEST_ID, id)]


def _trace_headers(scope: Scope) -> dict[str, str]:
    found = (pair for pair in scope["headers"] if pair[0] in _TRACE_HEADERS)
    return {name.decode(): value.decode("latin-1") for name, value in found}


def _timings(headers: Iterable[tuple[bytes, bytes]]) -> dict[str, float]:
    values = b",".join(value for name, value in headers if name == b"server-timing")
    return {f"headway.{part.decode()}_ms": float(ms) for part, ms in _TIMING.findall(values)}


def _method_and_route(scope: Scope) -> tuple[str, str]:
    method = scope.get("method", "GET")  # a WebSocket's scope has none
    method = method if method in HTTPMethod.__members__ else "HTTP"
    if app := scope.get("served_app"):
        return method, app.prefix or "/"
    return method, getattr(scope.get("route"), "path_format", "")
