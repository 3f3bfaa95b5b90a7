from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.engine import templates
from tests.server.process import Server, serving


@pytest.fixture(scope="session")
def server(tiny_model: Path) -> Iterator[Server]:
    with serving(tiny_model, "--device=cpu") as server:
        yield server


@pytest.fixture(scope="session")
def thinking_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    model = templates.write_with_template(tmp_path_factory.mktemp("thinking"), templates.THINKING)
    with serving(model) as server:
        yield server
