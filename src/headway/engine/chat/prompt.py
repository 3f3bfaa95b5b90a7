"""A chat's prompt, and the parser for the reply to it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from headway.engine.chat.thinking import Thinking, ThinkingParser
from headway.engine.chat.tool_formats import ToolFormat, ToolOptions
from headway.engine.chat.tool_parser import ReplyPart, ToolCallParser


class ThinkingDelta(NamedTuple):
    text: str


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    thinking: Thinking
    tool_options: ToolOptions | None
    format: ToolFormat
    is_prefilled: bool = False
    """Whether the prompt ends with the first words of the reply."""


class ReplyParser:
    """Splits one reply's text into thinking, text and tool calls."""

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
