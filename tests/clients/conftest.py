"""`make test-clients` runs these in an environment that has the clients, and not Headway."""

import asyncio
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.clients.models import CHAT, EMBEDDER, SCORED
from tests.server import process

HEADWAY = Path(__file__).parents[2] / ".venv/bin/headway"

# Only the server may download. The clients read these settings as they are imported.
AS_THE_USER_SET_IT = ("env", f"HF_HUB_OFFLINE={os.environ.get('HF_HUB_OFFLINE', '0')}")
os.environ |= {"HF_HUB_OFFLINE": "1", "LANGSMITH_TRACING_V2": "false"}


@pytest.fixture(scope="session")
def server() -> Iterator[process.Server]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process, "HEADWAY", [HEADWAY])
        arguments = CHAT, SCORED, EMBEDDER, "--device=cpu", "--max-model-len=2048"
        with process.serving_all(*arguments, prefix=AS_THE_USER_SET_IT) as server:
            yield server


@pytest.fixture(scope="session", autouse=True)
def data_home(tmp_path_factory: pytest.TempPathFactory):
    """Or the server would resume the user's own batch jobs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


other_hosts = []


def refuse_other_hosts(event, arguments):
    match event, arguments:
        case ("socket.getaddrinfo", (host, *_)) | ("socket.connect", (_, (host, *_))):
            if host not in ("127.0.0.1", b"127.0.0.1"):
                other_hosts.append(host)
                raise OSError(f"a client called {host}")


sys.addaudithook(refuse_other_hosts)


@pytest.fixture(autouse=True)
def only_the_server_is_called():
    """Telemetry hides its own errors, so refusing its calls would fail no test."""
    yield
    assert other_hosts == []


@pytest.fixture(scope="session")
def loop():
    """The Agents SDK shares its connections between all runs, so they need one event loop."""
    with asyncio.Runner() as runner:
        yield runner
