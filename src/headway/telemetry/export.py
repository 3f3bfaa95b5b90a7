"""Sends spans to a collector from a thread of their own, and bears with one that is down."""

import logging
import os
import socket
import threading
from collections.abc import Sequence
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from headway.telemetry.tracing import EXPORT_SECONDS

TIMEOUT_SECONDS = 2.0
"""Of one export with its retries, and so the most that a dead collector delays a process's end."""
REST_SECONDS = 5.0
"""After a failure, spans are dropped for this long without being encoded."""
QUIET_SECONDS = 600.0
"""The least time between two of a process's warnings."""

logger = logging.getLogger("headway.tracing")


def create_provider(collector: str) -> TracerProvider:
    own = Resource.create(
        {"service.name": "headway", "host.name": socket.gethostname(), "process.pid": os.getpid()}
    )
    provider = _Provider(resource=own.merge(OTELResourceDetector().detect()))
    exporter = PatientExporter(collector)
    provider.add_span_processor(
        BatchSpanProcessor(exporter, schedule_delay_millis=EXPORT_SECONDS * 1e3)
    )
    return provider


class _Provider(TracerProvider):
    """FastAPI traces itself once there is a provider. Its spans would repeat Headway's, and add
    each request's path and query, which may be a prompt."""

    def get_tracer(self, instrumenting_module_name: str, *args: Any, **kwargs: Any) -> trace.Tracer:
        if instrumenting_module_name == "fastapi":
            return trace.NoOpTracer()
        return super().get_tracer(instrumenting_module_name, *args, **kwargs)


class PatientExporter(SpanExporter):
    def __init__(self, collector: str) -> None:
        self._exporter = OTLPSpanExporter(collector, timeout=TIMEOUT_SECONDS)
        self._address = urlsplit(collector).netloc.rpartition("@")[2]
        self._resting_until = self._quiet_until = 0.0
        self._sender: int | None = None  # the thread that is in an export
        logging.getLogger(OTLPSpanExporter.__module__).addFilter(self._is_anothers)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        if monotonic() < self._resting_until:
            return SpanExportResult.FAILURE
        self._sender = threading.get_ident()
        try:
            result = self._exporter.export(spans)
        finally:
            self._sender = None
        if result is SpanExportResult.FAILURE:
            self._failed(monotonic())
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()  # type: ignore[no-untyped-call]

    def _failed(self, now: float) -> None:
        self._resting_until = now + REST_SECONDS
        if now >= self._quiet_until:
            self._quiet_until = now + QUIET_SECONDS
            logger.warning(
                "The collector at %s is down or refuses spans, so they are dropped until it takes "
                "them. It must speak OTLP over HTTP, usually on port 4318",
                self._address,
            )

    def _is_anothers(self, record: logging.LogRecord) -> bool:
        """The library logs every attempt, with the whole URL."""
        return record.thread != self._sender
