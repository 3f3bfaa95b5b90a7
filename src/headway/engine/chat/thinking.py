"""Finds a model's thinking in its reply as the text arrives, and limits its length."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from headway.checkpoints import Tokenizer
from headway.checkpoints.chat_template import ChatTemplate
from headway.engine.overlap import start_of_overlap
from headway.models.reply_formats import MARKER, THINK_TAGS, THINKING_FORMATS, ThinkingFormat


class ThinkingState(Enum):
    """Whether a reply begins inside a thought, or may begin by opening one."""

    NEVER = auto()
    MAYBE = auto()
    BEGUN = auto()


@dataclass(frozen=True)
class Thinking:
    """How one reply thinks."""

    state: ThinkingState = ThinkingState.NEVER
    format: ThinkingFormat = THINK_TAGS
    call_start: str = ""
    """Ends a thought as the closer does, if the reply may call tools and the model does that."""

    @classmethod
    def after(cls, prompt: str, prefill: str, format: ThinkingFormat | None) -> "Thinking":
        """Some templates open the thought, or close an empty one."""
        if format is None:
            return cls()
        end = prompt.rstrip()
        if end.endswith(format.answer_opener or format.closer) or format.closer in prefill:
            return cls(ThinkingState.NEVER, format)
        if prefill.startswith(format.opener) if prefill else end.endswith(format.opener):
            return cls(ThinkingState.BEGUN, format)
        return cls(ThinkingState.NEVER if prefill else ThinkingState.MAYBE, format)


def thinking_format_of(template: ChatTemplate, tokenizer: Tokenizer) -> ThinkingFormat | None:
    """The format whose tags the template names, or else the one whose tags are tokens."""
    for format in THINKING_FORMATS:
        is_named = format.opener in template.source or format.closer in template.source
        if is_named and (format.has_channels or "".join(format.answer_markup) in template.source):
            return format
    for format in reversed(THINKING_FORMATS):
        if all(tokenizer.token_id(marker) is not None for marker in MARKER.findall(format.opener)):
            return format
    return None


class ThinkingParser:
    """Separates thinking from the answer. It drops the markup, and the line breaks around it."""

    def __init__(self, thinking: Thinking) -> None:
        self.is_thinking = thinking.state is ThinkingState.BEGUN
        self.is_in_arguments = False
        """Set by a reader of calls, since in their arguments markup is text."""
        self._format = format = thinking.format
        self._call_start = thinking.call_start
        self._is_before_answer = thinking.state is ThinkingState.MAYBE
        self._at_edge = self.is_thinking  # whether only line breaks have come since markup
        self._unread = ""
        self._thought_ends = tuple(filter(None, (format.closer, thinking.call_start)))
        self._markup: tuple[str, ...] = ()  # what is looked for next
        if self.is_thinking:
            self._markup = self._thought_ends
        elif format.has_channels:
            self._markup = format.markup_in_answer

    @property
    def num_unread(self) -> int:
        """How many of the latest characters `read` has neither returned nor dropped."""
        return len(self._unread)

    def read(self, text: str, *, is_last: bool) -> tuple[str, str]:
        """Returns the text that is now known to be thinking, and that known to be answer."""
        self._unread += text
        thought = answer = ""
        while True:
            if self._is_before_answer and not self._read_leading_tag(is_last):
                return thought, answer
            end, markup = self._find_markup(is_last)
            if self.is_thinking:
                thought += self._take(len(self._unread[:end].rstrip("\n")))
            else:
                answer += self._take(end)
            if not markup:
                return thought, answer
            self._follow(markup)

    def _read_leading_tag(self, is_last: bool) -> bool:
        """Until the answer begins, a model may open a thought, or close one again. Returns False
        while the text may yet be such a tag."""
        tags = self._format.opener, self._format.closer
        while self._is_before_answer:
            start = self._unread.lstrip("\n")
            if tag := next(filter(start.startswith, tags), None):
                self._follow(tag)
            elif not is_last and any(tag.startswith(start) for tag in tags):
                return False
            else:
                self._is_before_answer = False
        return True

    def _find_markup(self, is_last: bool) -> tuple[int, str]:
        """Where the next markup begins or may begin, and that markup if it is whole. Of several
        that begin at one place, the longest counts."""
        text, markup = self._unread, self._markup
        if self.is_in_arguments or not markup:
            return len(text), ""
        end = min(start_of_overlap(text, each) for each in markup)
        # A reply may end in the middle of markup that is made of several markers.
        if is_last and not MARKER.match(text, end):
            end = len(text)
        found = [(at, each) for each in markup if 0 <= (at := text.find(each)) < end]
        return min(found, key=lambda x: (x[0], -len(x[1])), default=(end, ""))

    def _follow(self, markup: str) -> None:
        """The start of a call stays in the answer, and other markup is dropped."""
        format = self._format
        self.is_thinking, self._at_edge = markup == format.opener, True
        self._is_before_answer = markup == format.closer and not format.has_channels
        if markup == self._call_start or markup in format.recipient_marks:
            self._markup = (format.closer,)  # which may still follow the call
        else:
            self._unread = self._unread.partition(markup)[2]
            self._markup = self._thought_ends if self.is_thinking else format.markup_in_answer

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        if self._at_edge:
            taken = taken.lstrip("\n")
            self._at_edge = not taken
        return taken


class ThinkingBudget:
    """Forces the closing tag once a reply has thought for its budget of tokens.

    Its state depends only on the reply's tokens, so any engine can resume the reply.
    """

    def __init__(self, tokens: int, thinking: Thinking, tokenizer: Tokenizer) -> None:
        self._budget = tokens
        self._position = 0
        self._tokenizer = tokenizer
        self._parser = ThinkingParser(thinking)
        self._closing = tokenizer.encode(f"\n{thinking.format.closer}", add_special_tokens=False)
        self._num_forced = 0  # over all thoughts, since a model with channels may begin another

    def follow(self, tokens: Sequence[int], start: int) -> None:
        """Catches up with the reply, which is `tokens` from `start` on."""
        for token in tokens[start + self._position :]:
            self._num_forced += token == self._due()
            self._position += 1
            if token not in self._tokenizer.special_tokens:
                text = self._tokenizer.token_bytes(token).decode(errors="replace")
                self._parser.read(text, is_last=False)

    def narrow(self, allowed: bytes | None) -> bytes | None:
        """Narrows a grammar's mask to the next closing token, once that mask allows the token."""
        if (token := self._due()) is None:
            return allowed
        byte, bit = token // 8, 1 << token % 8
        if allowed and not allowed[byte] & bit:
            return allowed
        only = bytearray(self._tokenizer.num_tokens // 8 + 1)
        only[byte] = bit
        return bytes(only)

    def _due(self) -> int | None:
        is_spent = self._position >= self._budget and self._parser.is_thinking
        return self._closing[self._num_forced % len(self._closing)] if is_spent else None
