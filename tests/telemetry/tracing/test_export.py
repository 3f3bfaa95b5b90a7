import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from headway.exceptions import InvalidRequest
from headway.telemetry import spans, tracing
from headway.urgency import Origin, Urgency
from tests.server.process import run_headway
from tests.telemetry.tracing.collector import collecting


def test_a_failing_collector_is_named_once_then_left_alone_and_then_tried_again(
    caplog, monkeypatch
):
    monkeypatch.setattr(spans, "monotonic", lambda: now)
    with collecting() as collector:
        url = collector.url.replace("//", "//user:secret@") + "/v1/traces"
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(spans.BackoffExporter(url)))
        for now, collector.status in (100, 400), (101, 400), (110, 400), (111, 200), (120, 200):
            provider.get_tracer("test").start_span(str(now)).end()
    assert [span.name for span in collector.spans()] == ["100", "110", "120"]
    (message,) = caplog.messages
    assert f"The collector at 127.0.0.1:{collector.server_port} is down" in message


@pytest.mark.parametrize(
    ("given", "used"),
    [("http://box:4318/", "http://box:4318/v1/traces"), ("https://box/otlp", "https://box/otlp")],
)
def test_an_endpoint_without_a_path_gets_the_usual_one(given, used):
    assert tracing.parse_collector(given) == used


@pytest.mark.parametrize("url", ["", "box:4317", "grpc://box:4317", "http://", "http://box:x"])
def test_an_endpoint_that_is_not_http_is_refused(url):
    with pytest.raises(InvalidRequest, match="OTLP/HTTP collector"):
        tracing.parse_collector(url)


def test_without_the_extra_the_flag_names_it(tmp_path):
    (tmp_path / "opentelemetry.py").touch()  # hides the real one
    result = run_headway("serve", "--otlp-traces-endpoint=http://127.0.0.1:1", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (
        1,
        "error: --otlp-traces-endpoint needs the extra `otel`: in a clone, pip install '.[otel]'\n",
    )


def test_a_node_without_the_extra_warns_once_and_does_the_work(caplog, monkeypatch):
    monkeypatch.setattr(tracing, "_is_installed", lambda: False)
    monkeypatch.setattr(tracing, "_tracers", {})
    urgency = Urgency(origin=Origin("id", "http://127.0.0.1:1"))
    assert (tracing.begin("task", urgency), tracing.propagate(urgency)) == (None, urgency)
    (message,) = caplog.messages
    assert "pip install '.[otel]'" in message


def test_untraced_work_imports_no_opentelemetry_even_for_a_request():
    program = """
import sys, headway, headway.server.transport.server, headway.server.app
from headway.urgency import Origin, Urgency, adopt_urgency

def seen():
    return headway.current_urgency().origin.request_id, "opentelemetry" in sys.modules

adopt_urgency(Urgency(origin=Origin("mine")))
print(*seen(), *headway.get(headway.remote(seen).remote()))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "mine False mine False\n"
