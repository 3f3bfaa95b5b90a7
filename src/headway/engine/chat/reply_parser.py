"""Splits a chat's reply into thinking, text and tool calls, as it arrives."""

import json
import re
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from headway.engine.chat.argument_readers import argument_reader
from headway.engine.chat.conversation import ChatPrompt
from headway.engine.chat.thinking import ThinkingParser
from headway.engine.chat.tools import ToolOptions
from headway.engine.overlap import start_of_overlap
from headway.models.reply_formats import ToolFormat, pattern

_FIRST_KEYS = ('{"name"', '{"type"', '{"parameters"')
"""How a call may begin in a format that has no opener."""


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
    """Takes a reply's thinking out first, and then looks for calls in what is left."""

    def __init__(self, prompt: ChatPrompt, *, streams: bool, has_shape: bool = False) -> None:
        """`has_shape` says that the answer is a structured output."""
        self.thinking_tokens = 0
        self._thinking = ThinkingParser(prompt.thinking)
        self._calls = None
        if tools := prompt.tool_options:
            self._calls = ToolCallParser(prompt.format, tools, streams=streams, has_shape=has_shape)

    @property
    def has_whole_calls(self) -> bool:
        return bool(self._calls and self._calls.num_calls and not self._calls.is_inside_call)

    @property
    def is_in_answer(self) -> bool:
        """Whether the reply is now outside its thoughts and its calls."""
        return not (self._thinking.is_thinking or (self._calls and self._calls.has_begun_call))

    @property
    def num_unread(self) -> int:
        """How many of the latest characters `read_answer` has neither returned nor dropped."""
        return self._thinking.num_unread

    def read(self, text: str, *, is_last: bool) -> Iterator[ThinkingDelta | ReplyPart]:
        """Call it once for each token, with that token's text."""
        was_thinking = self._thinking.is_thinking
        thought, answer = self._thinking.read(text, is_last=is_last)
        self.thinking_tokens += was_thinking or self._thinking.is_thinking
        if thought:
            yield ThinkingDelta(thought)
        yield from self._read_calls(answer, is_last)

    def read_answer(self, character: str, *, is_last: bool) -> str:
        """In place of `read`, returns only the text in which a stop string counts. That includes
        the markup around calls, which it does not hold back."""
        was_in_call = self._calls and self._calls.has_begun_call
        _, answer = self._thinking.read(character, is_last=is_last)
        list(self._read_calls(answer, is_last))
        return "" if was_in_call else answer

    def _read_calls(self, answer: str, is_last: bool) -> Iterator[ReplyPart]:
        if self._calls:
            yield from self._calls.read(answer, is_last=is_last)
            self._thinking.is_in_arguments = self._calls.is_inside_call
        elif answer:
            yield answer


class ToolCallParser:
    """A state machine over a reply's text. A malformed call comes out as text, and nothing raises.

    With `streams`, a call is emitted as soon as its name is known, since the grammar guarantees the
    rest. Only the end of the reply can then leave the call unfinished.
    """

    def __init__(
        self, format: ToolFormat, tools: ToolOptions, *, streams: bool, has_shape: bool
    ) -> None:
        self.num_calls = 0
        self._format = format
        self._schemas = {tool.name: tool.parameters for tool in tools.allowed}
        held = {tool.name for tool in tools.held(format, has_shape=has_shape)}
        self._unchecked = self._schemas.keys() - held
        self._streams = streams
        footer = pattern(*format.footers)
        self._first_headers = _headers(format, f"{pattern(format.lead)}?")
        self._next_headers = _headers(format, footer + pattern(format.separator))
        self._end_of_call = re.compile(rf"{footer}?[\s\]}},;]*")
        self._state: _State = self._text if format.openers else self._start
        if has_shape:
            usual_headers = (format.headers[0].replace("$name", name) for name in self._schemas)
            self._call_starts = format.openers or tuple(usual_headers)
            self._state = self._shape_or_calls
        self._unread = ""
        self._is_last = False
        self._markup = ""  # what has been read of a call that may yet turn out to be text
        self._name = ""
        self._reader = argument_reader(format, None)
        self._written: list[str] = []  # the arguments in the model's syntax
        self._held: list[str] = []  # their JSON, as far as it has not been emitted

    @property
    def is_inside_call(self) -> bool:
        return self._state == self._arguments

    @property
    def has_begun_call(self) -> bool:
        """Whether it is between a call's opener and the end of its arguments."""
        is_after_opener = self._state == self._candidate and bool(self._format.openers)
        return is_after_opener or self.is_inside_call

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
            self._state = self._text
        yield from ()

    def _shape_or_calls(self) -> Iterator[ReplyPart]:
        """The grammar allows one or the other. In a shape, a call is only a part of the text."""
        if self._unread.startswith(self._call_starts):
            self._state = self._text if self._format.openers else self._candidate
        elif self._is_last or not any(x.startswith(self._unread) for x in self._call_starts):
            self._state = self._shape
        yield from ()

    def _shape(self) -> Iterator[ReplyPart]:
        yield self._take()

    def _text(self) -> Iterator[ReplyPart]:
        """Space before a call, or after the last, is not part of the text."""
        openers, unread = self._format.all_openers, self._unread
        if not openers:
            yield self._take()
        elif found := [(at, opener) for opener in openers if (at := unread.find(opener)) >= 0]:
            at, opener = min(found)
            yield (text := self._take(len(unread[:at].rstrip())))
            self._markup, self._state = self._take(at + len(opener) - len(text)), self._candidate
        elif self._is_last:
            yield self._take(len(unread.rstrip()) if self.num_calls else None)
        else:
            end = min(start_of_overlap(unread, opener) for opener in openers)
            yield self._take(len(unread[:end].rstrip()))

    def _candidate(self) -> Iterator[ReplyPart]:
        """After an opener."""
        if not (yield from self._read_header(self._first_headers)):
            yield from self._read_to_closer(0)

    def _after_call(self) -> Iterator[ReplyPart]:
        format = self._format
        if format.lists_calls and (yield from self._read_header(self._next_headers)):
            return
        if format.lists_calls or format.closer:
            end = self._end_of_call.match(self._unread)
            yield from self._read_to_closer(end.end() if end else 0)
        else:
            self._state = self._text

    def _read_header(self, headers: list[re.Pattern[str]]) -> Generator[ReplyPart, None, bool]:
        """Begins a call if a known tool's header comes next, and returns whether it did."""
        for header in headers:
            if (found := header.match(self._unread)) and found[1] in self._schemas:
                self._markup += self._take(found.end())
                self._name, self._state = found[1], self._arguments
                self._reader = argument_reader(self._format, self._schemas[self._name])
                if self._streams:
                    yield self._begin(self._name)
                return True
        return False

    def _read_to_closer(self, start: int) -> Iterator[ReplyPart]:
        """Waits for the closer, to see whether what it encloses from `start` on is calls."""
        closer = self._format.closer
        if not (self._is_last or (closer and closer in self._unread)):
            return
        self._take(start)
        inside, end, _ = self._unread.partition(closer) if closer else (self._unread, "", "")
        calls = self._parse(inside)
        if calls or (self._state == self._after_call and closer.startswith(inside)):
            self._take(len(inside + end))
        else:
            yield self._markup
        self._markup, self._state = "", self._text
        for name, arguments in calls:
            yield self._begin(name)
            yield ArgumentsDelta(arguments)

    def _arguments(self) -> Iterator[ReplyPart]:
        self._written.append(text := self._take())
        piece, rest = self._reader.read(text)
        if piece:
            self._held.append(piece)
        if self._streams and self._held:
            yield ArgumentsDelta(self._held.pop())
        if rest is not None:
            if not self._streams:
                yield self._begin(self._name)
                yield ArgumentsDelta("".join(self._held))
            self._markup, self._written, self._held = "", [], []
            self._unread, self._state = rest, self._after_call
        elif self._is_last and not self._streams:
            yield self._markup + "".join(self._written)

    def _begin(self, name: str) -> ToolCallStart:
        self.num_calls += 1
        return ToolCallStart(name)

    def _parse(self, text: str) -> list[tuple[str, str]]:
        """Parses calls in JSON that no header matches. Returns none unless `text` is all calls.

        The grammar has not seen these as calls, so none may be to a tool that it must check.
        """
        calls, decoder, rest = [], json.JSONDecoder(), text.strip().strip("[]")
        while rest := rest.lstrip(" \n,;"):
            try:
                call, end = decoder.raw_decode(rest)
                arguments = call.get("arguments", call.get("parameters", {}))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if call["name"] not in self._unchecked or not isinstance(arguments, dict):
                    return []
                calls.append((call["name"], json.dumps(arguments, allow_nan=False)))
            except (ValueError, LookupError, AttributeError, TypeError, RecursionError):
                return []
            rest = rest[end:]
        return calls


def _headers(format: ToolFormat, before: str) -> list[re.Pattern[str]]:
    """Each matches a header of any name, once the first character of the arguments has come.

    They match no more spellings than the grammar does, since it alone checks the arguments.
    """
    first = re.escape(format.arguments.write({})[0] if format.arguments else "{")
    headers = (pattern(each, name=r"([\w.:-]+)") for each in format.headers)
    return [re.compile(rf"{before}{header}\s*(?={first})") for header in headers]
