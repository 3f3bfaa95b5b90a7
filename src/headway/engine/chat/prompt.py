"""A chat's next turn: its prompt, its grammar, and how to read the reply."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from headway.engine.chat.thinking import Thinking, ThoughtReader
from headway.engine.chat.tools.definitions import ToolUse
from headway.engine.chat.tools.formats import ToolFormat
from headway.engine.chat.tools.reader import CallReader, Part


class Thought(NamedTuple):
    text: str


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    thinking: Thinking
    use: ToolUse | None
    format: ToolFormat
    is_prefilled: bool = False
    """Whether the prompt ends with the first words of the reply."""


class ReplyReader:
    """Splits one reply's text into thought, text and tool calls."""

    def __init__(self, prompt: ChatPrompt, *, streams: bool) -> None:
        self.thought_tokens = 0
        self._thoughts = ThoughtReader(prompt.thinking)
        self._calls = None
        if prompt.use:
            names = [tool.name for tool in prompt.use.allowed]
            self._calls = CallReader(prompt.format, names, streams=streams)

    @property
    def has_whole_calls(self) -> bool:
        return bool(self._calls and self._calls.num_calls and not self._calls.is_inside_call)

    def read(self, text: str, *, is_last: bool) -> Iterator[Thought | Part]:
        """Give it each token's text."""
        was_thinking = self._thoughts.is_thinking
        thought, answer = self._thoughts.read(text, is_last=is_last)
        self.thought_tokens += was_thinking or self._thoughts.is_thinking
        if thought:
            yield Thought(thought)
        if self._calls:
            yield from self._calls.read(answer, is_last=is_last)
        elif answer:
            yield answer
