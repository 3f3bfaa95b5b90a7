import json
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class FakeServer(ThreadingHTTPServer):
    """Speaks enough of OpenAI's API for a benchmark, and records what it is sent."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = ["first-model", "second-model"]
        self.paths = []
        self.keys = []
        self.bodies = []
        self.answer = lambda body: self.stream(self.events(body))
        """From a completion's body to the bytes that are sent back. Tests replace it."""

    @staticmethod
    def events(body, **usage):
        """The events of a faithful completion, unless `usage` says otherwise."""
        counts = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
        tokens = [{"choices": [{"text": "x"}], "usage": None}] * body["max_tokens"]
        return [*tokens, {"choices": [], "usage": counts | usage}]

    @staticmethod
    def stream(events):
        lines = [f"data: {data}\n\n".encode() for data in [*map(json.dumps, events), "[DONE]"]]
        chunks = b"".join(b"%x\r\n%b\r\n" % (len(line), line) for line in [*lines, b""])
        return b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks

    @staticmethod
    def whole(status, text):
        return f"HTTP/1.1 {status} Status\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.record()
        models = {"data": [{"id": name} for name in self.server.models]}
        self.wfile.write(self.server.whole(200, json.dumps(models)))

    def do_POST(self):
        self.record()
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.wfile.write(self.server.answer(body))

    def record(self):
        self.server.paths.append(self.path)
        self.server.keys.append(self.headers["Authorization"])


@pytest.fixture
def fake_server() -> Iterator[FakeServer]:
    with FakeServer() as server:
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        yield server
        server.shutdown()
        thread.join()
