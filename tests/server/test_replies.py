import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from headway.exceptions import EngineError
from headway.protocols.dialects import OPENAI
from headway.server.replies import EventStream


def lines_sent(text, error=None):
    sent = []

    steps = [OPENAI.encode([{"text": text}]), error]
    stream = Mock(next_step=AsyncMock(side_effect=steps))

    async def send(message):
        sent.append(message.get("body", b"").decode())

    asyncio.run(EventStream(stream, OPENAI)({}, None, send))
    stream.cancel.assert_called_once()
    return "".join(sent).splitlines()


def test_a_unicode_line_separator_does_not_split_an_event():
    assert lines_sent("so\u2028far") == ['data: {"text":"so\\u2028far"}', "", "data: [DONE]", ""]


@pytest.mark.parametrize(
    ("error", "message"), [(EngineError("not finite"), "not finite"), (KeyError(), "the server")]
)
def test_a_stream_that_breaks_ends_with_its_error_and_no_done(error, message):
    _, _, last, _ = lines_sent("so", error)
    assert last.startswith(f'data: {{"error":{{"message":"{message}')
