"""Splits a chat's reply into thinking, text and tool calls, as it arrives."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from headway.engine.chat.conversation import ChatPrompt
from headway.engine.chat.thinking import ThinkingParser
from headway.engine.chat.tool_formats import ToolFormat
from headway.engine.detokenizer import start_of_overlap

_SIGNIFICANT = re.compile(r'["\\{}]')
_FIRST_KEYS = ('{"name"', '{"type"', '{"parameters"')


class ThinkingDelta(NamedTuple):
    text: str


class ToolCallStart(NamedTuple):
    name: str


class ArgumentsDelta(NamedTuple):
    """More text of the latest call's arguments."""

    text: str


ReplyPart = str | ToolCallStart | ArgumentsDelta
_State = Callable[[], Iterator[ReplyPart]]


class ReplyParser:
    def __init__(self, prompt: ChatPrompt, *, streams: bool) -> None:
        self.thinking_tokens = 0
        self._thinking = ThinkingParser(prompt.thinking)
        self._calls = None
        if prompt.tool_options:
            names = [tool.name for tool in prompt.tool_options.allowed]
            self._calls = ToolCallParser(prompt.format, names, streams=streams)

    @property
    def has_whole_calls(self) -> bool:
        return bool(self._calls and self._calls.num_calls and not self._calls.is_inside_call)

    def read(self, text: str, *, is_last: bool) -> Iterator[ThinkingDelta | ReplyPart]:
        """Call it once for each token, with that token's text."""
        was_thinking = self._thinking.is_thinking
        thought, answer = self._thinking.read(text, is_last=is_last)
        self.thinking_tokens += was_thinking or self._thinking.is_thinking
        if thought:
            yield ThinkingDelta(thought)
        if self._calls:
            yield from self._calls.read(answer, is_last=is_last)
        elif answer:
            yield answer


class ToolCallParser:
    """A state machine over a reply's text. A malformed call comes out as text, and nothing raises.

    With `streams`, a call is emitted as soon as its name is known, since the grammar guarantees the
    rest. Only the end of the reply can then leave the call unfinished.
    """

    def __init__(self, format: ToolFormat, names: Collection[str], *, streams: bool) -> None:
        self.num_calls = 0
        self._format = format
        self._names = names
        self._streams = streams
        self._header = re.compile(rf"\s*\[?{format.any_header(names)}\s*(?=\{{)")
        self._state: _State = self._text if format.opener else self._start
        self._unread = ""
        self._is_last = False
        self._markup = ""  # what has been read of a call that may yet turn out to be text
        self._name = ""
        self._scanner = _ObjectScanner()
        self._held: list[str] = []  # the arguments that have not been emitted

    @property
    def is_inside_call(self) -> bool:
        return self._state == self._arguments

    def read(self, text: str, *, is_last: bool) -> Iterator[ReplyPart]:
        self._unread += text
        self._is_last = is_last
        state = None
        while state != self._state:
            state = self._state
            yield from filter(None, state())

    def _take(self, count: int | None = None) -> str:
        taken = self._unread[:count]
        self._unread = self._unread[len(taken) :]
        return taken

    def _start(self) -> Iterator[ReplyPart]:
        """Without an opener, only the reply's first characters can begin a call."""
        start = "".join(self._unread[:64].split())
        if start.startswith(_FIRST_KEYS):
            self._state = self._candidate
        elif self._is_last or not any(key.startswith(start) for key in _FIRST_KEYS):
            self._state = self._only_text
        yield from ()

    def _only_text(self) -> Iterator[ReplyPart]:
        yield self._take()

    def _text(self) -> Iterator[ReplyPart]:
        """Space before a call, or after the last, is not part of the text."""
        opener, unread = self._format.opener, self._unread
        if (at := unread.find(opener)) >= 0:
            yield (text := self._take(len(unread[:at].rstrip())))
            self._markup, self._state = self._take(at + len(opener) - len(text)), self._candidate
        elif self._is_last:
            yield self._take(len(unread.rstrip()) if self.num_calls else None)
        else:
            yield self._take(len(unread[: start_of_overlap(unread, opener)].rstrip()))

    def _candidate(self) -> Iterator[ReplyPart]:
        closer = self._format.closer
        if header := self._header.match(self._unread):
            self._markup += self._take(header.end())
            self._name, self._scanner, self._state = header[1], _ObjectScanner(), self._arguments
            if self._streams:
                yield self._begin(self._name)
        elif (closer and closer in self._unread) or self._is_last:
            inside, end, _ = self._unread.partition(closer) if closer else (self._unread, "", "")
            text = self._markup + self._take(len(inside + end))
            self._state = self._text if closer else self._only_text
            calls = self._parse(inside)
            yield "" if calls else text
            for name, arguments in calls:
                yield self._begin(name)
                yield ArgumentsDelta(arguments)

    def _arguments(self) -> Iterator[ReplyPart]:
        end = self._scanner.find_end(self._unread)
        if piece := self._take(end):
            self._held.append(piece)
        if self._streams and self._held:
            yield ArgumentsDelta(self._held.pop())
        if end is not None:
            if not self._streams:
                yield self._begin(self._name)
                yield ArgumentsDelta("".join(self._held))
            self._markup, self._held, self._state = "", [], self._after_call
        elif self._is_last and not self._streams:
            yield self._markup + "".join(self._held)

    def _after_call(self) -> Iterator[ReplyPart]:
        closer = self._format.closer
        self._unread = self._unread.lstrip(" \n}],;")
        if self._unread.startswith("{"):
            self._state = self._candidate
        elif not closer.startswith(self._unread) or (closer and self._unread == closer):
            self._unread = self._unread.removeprefix(closer)
            self._state = self._text if closer else self._only_text
        yield from ()

    def _begin(self, name: str) -> ToolCallStart:
        self.num_calls += 1
        return ToolCallStart(name)

    def _parse(self, text: str) -> list[tuple[str, str]]:
        """Parses calls that `_header` does not match. Returns none unless `text` is all calls."""
        calls, decoder, rest = [], json.JSONDecoder(), text.strip().strip("[]")
        while rest := rest.lstrip(" \n,;"):
            try:
                call, end = decoder.raw_decode(rest)
                arguments = call.get("arguments", call.get("parameters", {}))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if call["name"] not in self._names or not isinstance(arguments, dict):
                    return []
                calls.append((call["name"], json.dumps(arguments, allow_nan=False)))
            except (ValueError, LookupError, AttributeError, TypeError, RecursionError):
                return []
            rest = rest[end:]
        return calls


class _ObjectScanner:
    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._skip = 0  # characters of the next piece that are escaped

    def find_end(self, piece: str) -> int | None:
        """Where in this piece the JSON object ends, if it does."""
        at = self._skip
        while found := _SIGNIFICANT.search(piece, at):
            at = found.end()
            if found[0] == "\\":
                at += 1
            elif found[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if found[0] == "{" else -1
                if not self._depth:
                    return at
        self._skip = max(0, at - len(piece))
        return None
