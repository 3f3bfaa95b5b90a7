import asyncio

import pytest

from headway.exceptions import EngineError
from headway.server.replies import EventStream


def lines_sent(text, error=None):
    sent = []

    async def chunks():
        yield [{"text": text}]
        if error:
            raise error

    async def send(message):
        sent.append(message.get("body", b"").decode())

    asyncio.run(EventStream(chunks())({}, None, send))
    return "".join(sent).splitlines()


def test_a_unicode_line_separator_does_not_split_an_event():
    assert lines_sent("so\u2028far") == ['data: {"text":"so\\u2028far"}', "", "data: [DONE]", ""]


@pytest.mark.parametrize(
    ("error", "message"), [(EngineError("not finite"), "not finite"), (KeyError(), "the server")]
)
def test_a_stream_that_breaks_ends_with_its_error_and_no_done(error, message):
    _, _, last, _ = lines_sent("so", error)
    assert last.startswith(f'data: {{"error":{{"message":"{message}')
