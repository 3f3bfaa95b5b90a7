from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.server.process import Server, serving


@pytest.fixture(scope="session")
def server(tiny_model: Path) -> Iterator[Server]:
    with serving(tiny_model, "--device=cpu") as server:
        yield server
