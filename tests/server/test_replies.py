import asyncio

from headway.server.replies import EventStream


def test_a_unicode_line_separator_does_not_split_an_event():
    sent = []

    async def chunks():
        yield [{"text": "so\u2028far"}]

    async def send(message):
        sent.append(message.get("body", b"").decode())

    asyncio.run(EventStream(chunks())({}, None, send))
    assert "".join(sent).splitlines() == ['data: {"text":"so\\u2028far"}', "", "data: [DONE]", ""]
