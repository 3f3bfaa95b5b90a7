"""Nothing that `headway serve` is given is dropped."""

import json
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from headway.cli import app
from tests.server.process import run_headway, serving_all
from tests.server.wire import reply_of


@contextmanager
def engine(model):
    """Yields its URL, and the Authorization headers that it has been sent."""
    keys = set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            keys.add(self.headers["Authorization"])
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": [{"id": model}]}).encode())

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", keys
        server.shutdown()


def test_every_upstream_is_served_and_gets_only_its_own_key():
    with ExitStack() as stack:
        urls, keys = zip(*(stack.enter_context(engine(model)) for model in "abc"), strict=True)
        flags = [f"--upstream={url}" for url in urls]
        flags += [f"--upstream-api-key={key}" for key in ("for-a", "", "for-c")]
        server = stack.enter_context(serving_all(*flags))
        answers = [reply_of(server.complete(model=model))["data"] for model in (*"abc", None)]
        assert answers == [[{"id": model}] for model in "abca"]
    assert keys == ({"Bearer for-a"}, {None}, {"Bearer for-c"})


def test_two_upstreams_with_one_model_are_refused():
    with engine("same") as (first, _), engine("same") as (second, _):
        result = run_headway("serve", "--port=0", "--upstream", first, "--upstream", second)
    assert (result.returncode, "same" in result.stderr) == (1, True)


def test_a_model_does_not_replace_the_app_whose_name_it_has(tiny_model, tmp_path):
    source = "from headway import serve\napp = serve.deployment(lambda body: body, name='e').bind()"
    (tmp_path / "mine.py").write_text(source)
    with serving_all("mine:app", tiny_model, "--served-model-name=default", cwd=tmp_path) as server:
        assert server.http.post("/", json=7).json() == 7
        assert reply_of(server.complete(model="default", max_tokens=1))["choices"]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("--upstream=127.0.0.1:1 --upstream=127.0.0.1:2 --upstream-api-key=k", "got 1 for 2"),
        ("--upstream=127.0.0.1:1 --upstream-api-key=k --upstream-api-key=l", "got 2 for 1"),
        ("--upstream=127.0.0.1:1 --upstream-api-key=", "--upstream-api-key must be"),
        ("--api-key=k --api-key=l", "--api-key is given 2 times"),
        ("--keys=a.toml --keys=b.toml", "--keys is given 2 times"),
        ("--host=127.0.0.1 --host=::1", "--host is given 2 times"),
        ("./a --max-model-len=8 ./b --max-model-len=9", "one value for all targets"),
    ],
)
def test_flags_that_do_not_pair_up_are_refused(arguments, says, monkeypatch):
    # This process's log is pytest's.
    monkeypatch.setattr("headway.telemetry.logs.configure", lambda *_: None)
    result = CliRunner().invoke(app, ["serve", "--port=0", *arguments.split()])
    assert (result.exit_code, says in result.stderr) == (1, True), result.output
