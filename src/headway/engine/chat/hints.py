"""Finds where the prompts that may follow a chat will part from its prompt.

Only the template knows that, since it may rewrite earlier turns, as when it drops their thinking.
So each likely successor is rendered, and compared with the prompt.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from headway.checkpoints.control_tokens import ControlTokens
from headway.engine.chat.conversation import Conversation
from headway.engine.chat.history import Message
from headway.exceptions import InvalidRequest
from headway.scheduling.tokens.sequence import ReuseHints
from headway.validation.values import well_formed

_TEXT = "\N{OBJECT REPLACEMENT CHARACTER}"
"""Stands for a message that has yet to be written. No real one is likely to begin with it."""
_USER = {"role": "user", "content": _TEXT}


@dataclass(frozen=True)
class RenderedChat:
    text: str
    trusted: str
    """`text`, with control tokens only where the template wrote them."""
    tokens: list[int]


def reuse_hints(
    chat: Conversation, prompt: RenderedChat, control: ControlTokens, *, is_thinking: bool
) -> ReuseHints:
    """`is_thinking` says whether the prompt has opened the reply's thinking."""
    messages = chat.messages

    def shared_with(successor: Sequence[Message]) -> int:
        other = replace(chat, messages=[*successor, _USER], continue_final_message=False)
        try:
            return _shared_length(well_formed(other.render()[0]), prompt.text)
        except InvalidRequest:  # the template would refuse such a successor too
            return 0

    users = [index for index, message in enumerate(messages) if message["role"] == "user"] or [0]
    before = {index: shared_with(messages[:index]) for index in {users[0], users[-1]}}
    reply = {"role": "assistant", "content": _TEXT}
    if is_thinking:
        reply["reasoning_content"] = _TEXT
    answered = shared_with(messages if chat.continue_final_message else [*messages, reply])
    offsets = before[users[0]], before[users[-1]], answered
    # Templates that drop earlier thinking still show it while a loop of tool calls goes on.
    keeps_reply = bool(chat.tools) or answered in (0, len(prompt.text))
    new_chat, edit, next_turn = (_count_tokens(prompt, offset, control) for offset in offsets)
    return ReuseHints(new_chat, edit, next_turn, keeps_reply)


def _count_tokens(prompt: RenderedChat, offset: int, control: ControlTokens) -> int:
    """How many tokens lie before a character. It encodes only from the last control token on."""
    ids = {*control.ids.values()}
    in_text = control.pattern.finditer(prompt.trusted, 0, offset)
    in_tokens = (index for index, token in enumerate(prompt.tokens) if token in ids)
    start = first = 0
    for found, index in zip(in_text, in_tokens, strict=False):
        start, first = found.start(), index
    rest = control.encode(prompt.text[start:offset], trusted=prompt.trusted[start:offset])
    return first + _shared_length(rest, prompt.tokens[first:])


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of the common prefix. Comparing slices is far quicker than a loop over a long chat."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])
