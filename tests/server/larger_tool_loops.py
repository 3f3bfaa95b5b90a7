"""The same loops on models that are too large for `make test`. Name this file to run it."""

import pytest

from tests.server.process import serving
from tests.server.test_tool_loops import (  # noqa: F401 - collected here, with this `server`
    test_a_loop_over_chat,
    test_a_streamed_loop_over_messages,
    test_a_streamed_loop_over_responses,
)


@pytest.fixture(
    scope="module", params=["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"]
)
def server(request):
    with serving(request.param, "--max-model-len=2048", "--quantize=int8") as server:
        yield server
