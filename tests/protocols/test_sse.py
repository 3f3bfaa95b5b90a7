import pytest

from headway.protocols.sse import DONE, EventParser, ServerSentEvent, encode_event

STREAM = (
    ': ping\r\n\r\nevent: a\r\ndata: {"text":\r\ndata: "é\u2028"}\r\n\r\n'
    "id: 7\ndata:b\n\n\n\nerror: no memory\n\ndata: [DONE]"
).encode()


@pytest.mark.parametrize("size", [1, 2, 3, 7, len(STREAM)])
def test_events_are_the_same_wherever_the_stream_is_cut(size):
    parser = EventParser()
    pieces = [STREAM[start : start + size] for start in range(0, len(STREAM), size)]
    assert [event for piece in pieces for event in parser.feed(piece)] == [
        ServerSentEvent('{"text":\n"é\u2028"}'.encode(), b"a"),
        ServerSentEvent(b"b"),
        ServerSentEvent(b"no memory", b"error"),
    ]
    assert parser.finish() == [ServerSentEvent(DONE)]
    assert parser.finish() == []


def test_what_is_written_parses_back():
    stream = encode_event(b"{}", b"ping") + encode_event(DONE)
    assert stream == b"event: ping\ndata: {}\n\ndata: [DONE]\n\n"
    assert EventParser().feed(stream) == [ServerSentEvent(b"{}", b"ping"), ServerSentEvent(DONE)]
