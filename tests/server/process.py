"""A real `headway serve` process, and the clients that talk to it."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import httpx
import openai
import psutil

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

    @property
    def address(self) -> str:
        """What joins its runtime. "auto" would not do, since other tests run servers too."""
        files = (each.cmdline()[-1] for each in psutil.Process(self.process.pid).children())
        (address,) = (path for file in files if Path(path := f"{file}/sock").exists())
        return address

    def log(self) -> str:
        self._stderr.seek(0)
        return self._stderr.read()

    def replicas(self, deployment: str) -> list[int]:
        """The pids of those that are ready."""
        deployments = self.http.get("/status").json()["deployments"]
        found = [r for each in deployments if each["name"] == deployment for r in each["replicas"]]
        return [replica["pid"] for replica in found if replica["state"] == "ready"]

    def complete(self, **fields: object) -> httpx.Response:
        return self.http.post("/v1/completions", json={"prompt": "Hello", **fields})

    def chat(self, **fields: object) -> httpx.Response:
        messages = [{"role": "user", "content": "Hello"}]
        body = {"messages": messages, "max_tokens": 4, **fields}
        return self.http.post("/v1/chat/completions", json=body)


@contextmanager
def serving(model: object, *flags: str) -> Iterator[Server]:
    """Serves the model under the name "model"."""
    with serving_all(model, "--served-model-name=model", *flags) as server:
        yield server


@contextmanager
def serving_all(
    *arguments: object, cwd=None, expects_traceback=False, prefix=()
) -> Iterator[Server]:
    command = [*prefix, *HEADWAY, "serve", "--port=0", *map(str, arguments)]
    with (
        tempfile.TemporaryFile("a+") as stderr,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=stderr, text=True, cwd=cwd
        ) as process,
    ):
        try:
            ready = ""
            while "Try it" not in ready and (line := process.stdout.readline()):
                ready += line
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
                assert expects_traceback or "Traceback" not in server.log(), server.log()
        finally:
            process.kill()


def run_headway(*arguments: object, stdin: str = "", cwd=None) -> subprocess.CompletedProcess[str]:
    command = [*HEADWAY, *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, capture_output=True, text=True, timeout=PATIENCE, cwd=cwd
    )
