"""Headway's spans. They hold names, numbers and errors' types, and no text of a request's."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextvars import Token
from typing import Self

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from headway.exceptions import RayTaskError, TaskCancelledError
from headway.telemetry.export import create_provider
from headway.urgency import Urgency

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

    def rename(self, name: str) -> None:
        self.inner.update_name(name)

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
    """Makes the spans that go to one collector."""

    def __init__(self, collector: str) -> None:
        self._provider = create_provider(collector)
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
        """It can be in only one trace, so it joins the first that is kept, and all link to it."""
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
