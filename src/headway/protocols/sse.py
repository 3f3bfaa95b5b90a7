"""Writes and parses server-sent events. It imports only the standard library."""

from typing import NamedTuple

DONE = b"[DONE]"
"""The data of the event that ends an OpenAI stream."""


class ServerSentEvent(NamedTuple):
    data: bytes
    name: bytes = b""


def encode_event(data: bytes, name: bytes | None = None) -> bytes:
    """Neither argument may contain a line break."""
    if name is None:
        return b"data: %b\n\n" % data
    return b"event: %b\ndata: %b\n\n" % (name, data)


class EventParser:
    """Splits a byte stream into events, wherever the network has cut it.

    It works on bytes because text readers such as httpx's also end a line at U+2028, which a
    reply may contain.
    """

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, piece: bytes) -> list[ServerSentEvent]:
        """Returns the events that `piece` completes, without comments and empty events."""
        buffered = (self._unfinished + piece).replace(b"\r\n", b"\n")
        *blocks, self._unfinished = buffered.split(b"\n\n")
        return [event for event in map(_parse, blocks) if any(event)]

    def finish(self) -> list[ServerSentEvent]:
        """At the end of the stream. Some servers send no blank line after their last event."""
        return self.feed(b"\n\n")


def _parse(block: bytes) -> ServerSentEvent:
    name, data = b"", []
    for line in block.split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip()
        elif field == b"error":  # older builds of llama.cpp report errors in a field of their own
            return ServerSentEvent(value.strip(), b"error")
    return ServerSentEvent(b"\n".join(data).strip(), name)
