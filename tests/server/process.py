"""A real `headway serve` process, and the clients that talk to it."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import httpx
import openai

HEADWAY = [sys.executable, "-m", "headway"]
PATIENCE = 300
"""Seconds before a test gives up. Only a hang takes this long."""


@dataclass
class Server:
    process: subprocess.Popen[str]
    ready_message: str
    url: str
    http: httpx.Client
    openai: openai.OpenAI
    _stderr: IO[str]

    def log(self) -> str:
        self._stderr.seek(0)
        return self._stderr.read()

    def complete(self, **fields: object) -> httpx.Response:
        return self.http.post("/v1/completions", json={"prompt": "Hello", **fields})

    def chat(self, **fields: object) -> httpx.Response:
        messages = [{"role": "user", "content": "Hello"}]
        body = {"messages": messages, "max_tokens": 4, **fields}
        return self.http.post("/v1/chat/completions", json=body)


@contextmanager
def serving(model: object, *flags: str) -> Iterator[Server]:
    """Serves the model under the name "model". A traceback in its log fails the test."""
    command = [*HEADWAY, "serve", str(model), "--port=0", "--served-model-name=model", *flags]
    with (
        tempfile.TemporaryFile("a+") as stderr,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process,
    ):
        try:
            ready = process.stdout.readline() + process.stdout.readline()
            stderr.seek(0)
            match = re.search(r"http://\S+", ready)
            assert match, stderr.read()
            url = match.group()
            with (
                httpx.Client(base_url=url, timeout=PATIENCE) as http,
                openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
            ):
                server = Server(process, ready, url, http, client, stderr)
                yield server
                assert "Traceback" not in server.log()
        finally:
            process.kill()


def run_headway(*arguments: object, stdin: str = "") -> subprocess.CompletedProcess[str]:
    command = [*HEADWAY, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=PATIENCE)
