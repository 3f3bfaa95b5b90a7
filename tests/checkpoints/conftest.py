from collections.abc import Callable
from pathlib import Path

import pytest

from headway.checkpoints import Checkpoint
from headway.exceptions import CheckpointError
from tests.tiny import write_checkpoint


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    """A checkpoint that the test may change."""
    return write_checkpoint(tmp_path / "model")


@pytest.fixture
def refusal() -> Callable[[Path | str], str]:
    """Opens a model that must be refused in one line, and gives that line."""

    def open_and_fail(model: Path | str) -> str:
        with pytest.raises(CheckpointError) as caught:
            Checkpoint.open(model)
        (line,) = str(caught.value).splitlines()
        return line

    return open_and_fail
