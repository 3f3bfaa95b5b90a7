"""Reads an upstream engine's stream of server-sent events, and tells whether it was whole."""

from collections.abc import AsyncGenerator, AsyncIterable

import httpx

from headway.exceptions import UpstreamError
from headway.hosting.upstream.replies import read_error, read_reply
from headway.protocols.parsing import Json

_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
"""Messages and Responses end with one of these, and not with `[DONE]`."""


async def read_events(
    pieces: AsyncIterable[bytes], num_choices: int = 1
) -> AsyncGenerator[list[Json], None]:
    """Yields the chunks, as many at once as have arrived. Raises unless they make a whole reply."""
    stream, unfinished = _Stream(), b""
    try:
        async for piece in pieces:
            *events, unfinished = (unfinished + piece).replace(b"\r\n", b"\n").split(b"\n\n")
            chunks: list[Json] = []
            try:
                chunks.extend(chunk for event in events if (chunk := stream.read(event)))
            except UpstreamError:
                if chunks:
                    yield chunks
                raise
            if chunks:
                yield chunks
    except httpx.HTTPError:
        if not stream.has_ended:
            raise
    if chunk := stream.read(unfinished):
        yield [chunk]
    if not (stream.has_ended or stream.has_finished(num_choices)):  # some engines send no [DONE]
        raise UpstreamError("the upstream's stream ended before its reply was whole")


class _Stream:
    def __init__(self) -> None:
        self.has_ended = False
        self._finished: dict[str, bool] = {}  # by the index of each choice that has begun
        self._awaits_last_event = False

    def has_finished(self, num_choices: int) -> bool:
        return len(self._finished) >= num_choices and all(self._finished.values())

    def read(self, event: bytes) -> Json | None:
        """Raises the error that the event reports."""
        fields = [line.partition(b":") for line in event.split(b"\n")]
        data = b"\n".join(value for name, _, value in fields if name == b"data").strip()
        for name, _, value in fields:
            if name == b"error":  # as older builds of llama.cpp send one
                raise read_error(value)
            if name == b"event" and value.strip() == b"error":
                raise read_error(data)
        if data == b"[DONE]":
            self.has_ended |= not self._awaits_last_event
        elif data:
            if not isinstance(chunk := read_reply(data), dict):
                raise UpstreamError("the upstream's stream is not in OpenAI's format")
            self._note(chunk)
            return chunk
        return None

    def _note(self, chunk: Json) -> None:
        match chunk:
            case {"choices": list(choices)}:
                for choice in (each for each in choices if isinstance(each, dict)):
                    if not self._finished.get(index := str(choice.get("index"))):
                        self._finished[index] = bool(choice.get("finish_reason"))
            case {"type": kind}:
                self._awaits_last_event |= kind in ("message_start", "response.created")
                self.has_ended |= kind in _LAST_EVENTS
