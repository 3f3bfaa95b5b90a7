"""The tests run on a GPU where there is one, and otherwise in Triton's interpreter."""

from collections.abc import Iterator

import pytest
import torch

from tests.backends.torch.triton_modes import interpreted


@pytest.fixture
def device() -> Iterator[str]:
    if torch.cuda.is_available():
        yield "cuda"
    else:
        with interpreted():
            yield "cpu"
