import inspect
import signal
import socket
import subprocess
import sys
from dataclasses import asdict

import httpx
import psutil
import pytest

import headway
from headway.cli.serve import serve
from headway.engine.options import EngineOptions
from tests.server.process import PATIENCE, run_headway, serving
from tests.tiny import write_checkpoint

LONG = {"prompt": "Hello", "max_tokens": 2000, "ignore_eos": True, "stream": True}


def only_error(result):
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


def test_version():
    assert run_headway("--version").stdout == f"headway {headway.__version__}\n"


def test_loading_the_commands_imports_nothing_heavy():
    script = "import sys, headway.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"httpx", "numpy", "pydantic", "tokenizers", "uvicorn"}.isdisjoint(loaded)


def test_every_engine_option_is_a_flag_with_the_same_default():
    flags = inspect.signature(serve).parameters
    defaults = asdict(EngineOptions())
    assert {name: flags[name].default for name in defaults} == defaults


def test_a_server_listens_on_loopback_only_and_says_what_to_type_next(tiny_model):
    with serving(tiny_model) as server:
        sockets = psutil.Process(server.process.pid).net_connections()
    assert [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN] == ["127.0.0.1"]
    assert server.ready_message.endswith(f"headway chat --url {server.url}\n")


def test_a_port_in_use_fails_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_headway("serve", tmp_path / "missing", "--port", port)
    assert f"port {port} on 127.0.0.1 is in use" in only_error(result)


@pytest.mark.parametrize(
    ("flag", "says"),
    [
        ("--max-num-seqs=0", "--max-num-seqs must be a whole number from 1"),
        ("--kv-cache-memory=lots", "--kv-cache-memory must be"),
        ("--kv-cache-memory=900TiB", "memory"),
        ("--max-model-len=4096", "2048"),
        ("--device=abacus", "abacus"),
        ("--api-key=", "--api-key must be"),
    ],
)
def test_a_bad_flag_is_one_line(tiny_model, flag, says):
    assert says in only_error(run_headway("serve", tiny_model, "--port=0", flag))


def test_a_missing_model_is_one_line(tmp_path):
    assert "missing" in only_error(run_headway("serve", tmp_path / "missing", "--port=0"))


def test_a_damaged_model_is_one_line(tmp_path):
    weights = write_checkpoint(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:9000])
    assert "model.safetensors" in only_error(run_headway("serve", tmp_path, "--port=0"))


def test_sigterm_lets_a_stream_finish(tiny_model):
    with serving(tiny_model) as server:
        with server.http.stream(
            "POST", "/v1/completions", json={**LONG, "max_tokens": 200}
        ) as reply:
            server.process.terminate()
            assert reply.read().endswith(b"data: [DONE]\n\n")
        assert server.process.wait(PATIENCE) == 0
        assert (server.process.stdout.read(), server.log()) == ("Stopped.\n", "")


def test_ctrl_c_does_not_wait_for_streams(tiny_model):
    with serving(tiny_model, "--max-num-seqs=1") as server:
        body = {**LONG, "prompt": ["Hello"] * 1000}
        with server.http.stream("POST", "/v1/completions", json=body) as reply:
            server.process.send_signal(signal.SIGINT)
            with pytest.raises(httpx.TransportError):
                reply.read()
        assert server.process.wait(PATIENCE) == 0
        assert (server.process.stdout.read(), server.log()) == ("Stopped.\n", "")
