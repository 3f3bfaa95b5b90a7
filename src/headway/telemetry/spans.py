"""Spans on OpenTelemetry, and their export. `tracing.py` imports this only once it is needed.

A span holds names, numbers and error types, and never any text of a request.
"""

import asyncio
import logging
import os
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextvars import Token
from time import monotonic
from typing import Any, Self
from urllib.parse import urlsplit

from opentelemetry import context, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from headway.exceptions import RayTaskError, TaskCancelledError
from headway.urgency import Urgency

logger = logging.getLogger("headway.tracing")

TIMEOUT_SECONDS = 2.0
"""Bounds one export with its retries, and so how long a dead collector delays a process's exit."""
BACKOFF_SECONDS = 5.0
"""After a failure, spans are dropped for this long without being encoded."""
WARNING_INTERVAL_SECONDS = 600.0
"""The least time between two warnings of a failing collector."""

Attributes = Mapping[str, str | float | bool]

_W3C = TraceContextTextMapPropagator()
_CANCELLED = (
    *(asyncio.CancelledError, GeneratorExit, InterruptedError),
    *(KeyboardInterrupt, TaskCancelledError),
)


class Span:
    def __init__(self, tracer: "Tracer", span: trace.Span) -> None:
        self.tracer = tracer
        self.inner = span
        self._token: Token[context.Context] | None = None

    def make_current(self) -> Self:
        """Users' spans and the work that is submitted then become its children."""
        self._token = context.attach(trace.set_span_in_context(self.inner))
        return self

    def set(self, attributes: Attributes) -> None:
        self.inner.set_attributes(attributes)

    def describe(self, urgency: Urgency) -> None:
        self.set(
            {
                "headway.priority": urgency.priority,
                "headway.priority_class": urgency.priority_class.name.lower(),
                "headway.tenant": urgency.tenant,
            }
        )
        if urgency.origin and urgency.origin.request_id:
            self.set({"headway.request_id": urgency.origin.request_id})

    def fail(self, error: BaseException | str) -> None:
        """Only an exception's type is kept, since its text may quote a prompt."""
        if isinstance(error, RayTaskError):
            error = error.cause or error
        if isinstance(error, _CANCELLED):
            self.set({"headway.cancelled": True})
        else:
            self.set({"error.type": error if isinstance(error, str) else type(error).__name__})
            self.inner.set_status(trace.StatusCode.ERROR)

    def end(self) -> None:
        if self._token:
            context.detach(self._token)
        self.inner.end()


class Tracer:
    def __init__(self, collector: str, export_seconds: float) -> None:
        host, pid = socket.gethostname(), os.getpid()
        own = Resource.create({"service.name": "headway", "host.name": host, "process.pid": pid})
        self._provider = _Provider(resource=own.merge(OTELResourceDetector().detect()))
        exporter = BackoffExporter(collector)
        self._provider.add_span_processor(
            BatchSpanProcessor(exporter, schedule_delay_millis=export_seconds * 1e3)
        )
        self._tracer = self._provider.get_tracer("headway")
        self._has_begun = False

    def flush(self) -> None:
        self._provider.force_flush()

    def current_headers(self) -> dict[str, str]:
        """`traceparent` and `tracestate`, or nothing outside any span."""
        headers: dict[str, str] = {}
        _W3C.inject(headers)
        return headers

    def request(self, headers: Mapping[str, str]) -> Span:
        return self._start("HTTP", _W3C.extract(headers), trace.SpanKind.SERVER).make_current()

    def work(self, name: str, urgency: Urgency) -> Span:
        assert urgency.origin
        waited = max(0.0, time.time() - urgency.origin.sent)  # two machines' clocks may differ
        span = self._start(name, _W3C.extract(urgency.origin.parent or {}), trace.SpanKind.CONSUMER)
        span.describe(urgency)
        span.set({"headway.wait_ms": round(waited * 1e3, 3)})
        return span

    def batch(self, name: str, urgency: Urgency, items: Sequence[Span], size: int) -> Span:
        """A span has one trace, so a batch joins its first sampled item's and links to them all."""
        lead = max(items, key=lambda item: item.inner.is_recording())
        batch = self._start(name, trace.set_span_in_context(lead.inner), trace.SpanKind.INTERNAL)
        batch.describe(urgency)
        for item in items:
            batch.inner.add_link(item.inner.get_span_context())
            item.inner.add_link(batch.inner.get_span_context())
        for span in (batch, *items):
            span.set({"headway.batch_size": size})
        return batch

    def _start(self, name: str, parent: context.Context, kind: trace.SpanKind) -> Span:
        if not self._has_begun:  # by now users' code has loaded, and may have a provider of its own
            self._has_begun = True
            if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
                trace.set_tracer_provider(self._provider)
        return Span(self, self._tracer.start_span(name, parent, kind))


class _Provider(TracerProvider):
    """FastAPI traces itself once there is a provider. Its spans would repeat Headway's, and add
    each request's path and query, which may be a prompt."""

    def get_tracer(self, instrumenting_module_name: str, *args: Any, **kwargs: Any) -> trace.Tracer:
        if instrumenting_module_name == "fastapi":
            return trace.NoOpTracer()
        return super().get_tracer(instrumenting_module_name, *args, **kwargs)


class BackoffExporter(SpanExporter):
    """The OTLP exporter, backing off from a collector that is down, and warning of it rarely."""

    def __init__(self, collector: str) -> None:
        self._exporter = OTLPSpanExporter(collector, timeout=TIMEOUT_SECONDS)
        self._address = urlsplit(collector).netloc.rpartition("@")[2]
        self._retry_at = self._warn_at = 0.0
        self._exporting_thread: int | None = None
        logging.getLogger(OTLPSpanExporter.__module__).addFilter(self._is_from_other_thread)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        if monotonic() < self._retry_at:
            return SpanExportResult.FAILURE
        self._exporting_thread = threading.get_ident()
        try:
            result = self._exporter.export(spans)
        finally:
            self._exporting_thread = None
        if result is SpanExportResult.FAILURE:
            self._failed(monotonic())
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()  # type: ignore[no-untyped-call]

    def _failed(self, now: float) -> None:
        self._retry_at = now + BACKOFF_SECONDS
        if now >= self._warn_at:
            self._warn_at = now + WARNING_INTERVAL_SECONDS
            logger.warning(
                "The collector at %s is down or refuses spans, so they are dropped until it takes "
                "them. It must speak OTLP over HTTP, usually on port 4318",
                self._address,
            )

    def _is_from_other_thread(self, record: logging.LogRecord) -> bool:
        """Drops the library's records of our exports: it logs every attempt, with the whole URL."""
        return record.thread != self._exporting_thread
