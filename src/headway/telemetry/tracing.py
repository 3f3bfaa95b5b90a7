"""Traces that follow a request through hops, batches and tasks.

A request's `Origin` travels in its urgency, and names the collector and the span that submitted
the work. So work without an origin costs one check, and OpenTelemetry is imported only by a
process that is told of a collector.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from headway.exceptions import InvalidRequest
from headway.urgency import Urgency

if TYPE_CHECKING:
    from headway.telemetry.spans import Span, Tracer

EXPORT_SECONDS = 0.2
"""How long a process buffers finished spans before it sends them."""

_EXTRA = "needs the extra `otel`: in a clone, pip install '.[otel]'"
_NEEDED = ("opentelemetry.sdk.trace", "opentelemetry.exporter.otlp.proto.http")


class _Process:
    collector: str | None = None


_tracers: dict[str, "Tracer | None"] = {}


def parse_collector(url: str) -> str:
    """Returns the URL to post spans to. Raises `InvalidRequest` if tracing to it cannot work."""
    field = "otlp_traces_endpoint"
    try:
        parts = urlsplit(url)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_usable = False
    if not is_usable:  # the URL may hold a password, so it is not repeated
        raise InvalidRequest(
            f"{field} must be the URL of an OTLP/HTTP collector, such as http://localhost:4318; "
            "gRPC is not supported",
            field,
        )
    if not _is_installed():
        raise InvalidRequest(f"{field} {_EXTRA}", field)
    return url if parts.path.strip("/") else parts._replace(path="/v1/traces").geturl()


def start(collector: str) -> None:
    """Traces this process's HTTP requests, and pays for the imports before any arrives."""
    _Process.collector = collector
    _tracer(collector)


def current_collector() -> str | None:
    return _Process.collector


def flush() -> None:
    """Blocks until this process's spans have been sent, or for a few seconds at most."""
    for tracer in filter(None, list(_tracers.values())):
        tracer.flush()


def finish() -> None:
    """Gives workers time to send their spans before this program's exit kills them."""
    if _Process.collector:
        time.sleep(3 * EXPORT_SECONDS)
        flush()


def propagate(urgency: Urgency) -> Urgency:
    """The urgency to submit work with, so that the work's span is a child of the current span."""
    if (origin := urgency.origin) and origin.collector and (tracer := _tracer(origin.collector)):
        parent = tracer.current_headers() or origin.parent
        return replace(urgency, origin=origin._replace(parent=parent, sent=time.time()))
    return urgency


def begin_request(collector: str, headers: Mapping[str, str]) -> "Span | None":
    """Continues the caller's trace, if it has one. The span is current until it ends."""
    return tracer.request(headers) if (tracer := _tracer(collector)) else None


def begin(name: str, urgency: Urgency) -> "Span | None":
    """Starts the span of a task or call, if it is traced. The span is current until it ends."""
    span = begin_item(name, urgency)
    return span and span.make_current()


def begin_item(name: str, urgency: Urgency) -> "Span | None":
    """Like `begin`, but the span does not become current, since a batch has several items."""
    origin = urgency.origin
    tracer = _tracer(origin.collector) if origin and origin.collector else None
    return tracer.work(name, urgency) if tracer else None


def begin_batch(name: str, urgency: Urgency, items: Sequence["Span"], size: int) -> "Span":
    """`items` are the spans of the traced items. The batch's span is current until it ends."""
    return items[0].tracer.batch(name, urgency, items, size).make_current()


def _tracer(collector: str) -> "Tracer | None":
    if collector not in _tracers:
        if _is_installed():
            from headway.telemetry.spans import Tracer

            _tracers.setdefault(collector, Tracer(collector, EXPORT_SECONDS))
        else:  # a node of a cluster may lack it, which is no reason to fail requests
            _tracers[collector] = None
            logging.getLogger("headway.tracing").warning("This node sends no traces. It %s", _EXTRA)
    return _tracers[collector]


@cache
def _is_installed() -> bool:
    try:
        return all(map(find_spec, _NEEDED))
    except ModuleNotFoundError:
        return False
