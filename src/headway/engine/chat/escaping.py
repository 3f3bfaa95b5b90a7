"""Keeps text in a chat's messages from being tokenised as control tokens.

A template may trim, split, join or quote what it is given, so a position in the prompt does not
show where its text came from. The chat is therefore rendered again, with a placeholder for each
*opener*: a character that could begin a control token. Only that rendering's control tokens count.
"""

import json
import re
import secrets
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from headway.checkpoints import Tokenizer
from headway.checkpoints.control_tokens import is_markup
from headway.engine.chat.conversation import ChatConventions, Conversation
from headway.engine.chat.history import ROLES, THINKING_KEYS
from headway.exceptions import InvalidRequest
from headway.models.reply_formats import MARKER

MAX_OPENERS = 1_000_000
"""The most openers in a chat. Each costs time, even in text that the template leaves out."""

_REPLY_MARKUP = {"<think>", "</think>", "<tool_call>", "</tool_call>"}
_RESULT_MARKUP = {"<tool_response>", "</tool_response>"}
_KEYS = {"role", "content", "tool_calls", "tool_call_id", "id", "function", "name", "arguments"}
"""The keys of a message that Headway itself reads."""
_REPLY_FIELDS = ("content", *THINKING_KEYS)
"""The keys under which a message has a reply's text. A call's arguments are data, not text."""
_LOOKED_UP = re.compile(r"""(?<=\.)\w+|(?<=["'])\w+(?=["'])""")
"""Matches an attribute or a quoted word in a template."""
_PLACEHOLDERS = range(0x20000, 0x2A6D7)
"""Rare ideographs. They are printable and have no case, so a template's filters keep them."""
_ATTEMPTS = 64
"""Tries to find an unused placeholder. All fail only if the chat has nearly every candidate."""


class EscapedPrompt(NamedTuple):
    text: str
    """The whole prompt, with no placeholder."""
    trusted: tuple[str, str]
    """The prompt and its prefill with placeholders, aligned with `text` character for character."""
    num_hidden: int
    """How many control tokens only `text` spells."""


class ControlTokenEscaper:
    """Escapes one model's control tokens in chats. Thread-safe."""

    def __init__(
        self, tokenizer: Tokenizer, conventions: ChatConventions, end_ids: Collection[int]
    ) -> None:
        template, thinking = conventions.template, conventions.thinking

        def show(*roles: str) -> str:
            return template.try_render([{"role": role, "content": "?"} for role in roles], {})

        # Some templates join a token from pieces, such as "<" and a role.
        exchange = conventions.with_tools.render_exchange()
        around_others = "".join(
            [show("user"), show("system", "user"), show("tool"), exchange, *_RESULT_MARKUP]
        )
        written = (
            template.source
            + around_others
            + show("user", "assistant")
            + "".join(tokenizer.reply_markers)
        )
        self.control = tokenizer.control_tokens(
            lambda token, text: token in end_ids or is_markup(text, written)
        )
        self._in_replies = _REPLY_MARKUP | {
            text
            for text, token in self.control.ids.items()
            if text not in tokenizer.reply_markers
            and not (token in tokenizer.special_tokens or token in end_ids or text in around_others)
        }
        """The control tokens allowed in an assistant's message, since replies contain them."""
        if thinking and not thinking.answer_opener:  # Harmony's tags could also end a turn
            self._in_replies |= {*MARKER.findall(thinking.opener + thinking.closer)}
        self._reply_token = re.compile(f"({'|'.join(map(re.escape, self._in_replies))})")
        self._source = template.source

        self._openers = {text[0] for text in self.control.ids}
        self._marks = {"<", *(c for c in self._openers if not re.match(r"[\w\s]", c))}
        """The openers that are punctuation. Hiding a letter would change the keys of a message."""
        marks = re.escape("".join(self._marks))
        # A template may write the opener itself, as in "<" + key + ">", and the key the rest.
        self._first_word = re.compile(rf"\0[^\w\0{marks}]*(\w+)")
        self._names = {word for text in self.control.ids for word in re.findall(r"\w+", text)[:1]}
        self._looked_up = {*_LOOKED_UP.findall(template.source), *ROLES, *_KEYS, *THINKING_KEYS}
        """The texts that must reach the template unchanged, though they may name a token."""

    def escape(self, chat: Conversation) -> EscapedPrompt | None:
        """Returns None if no text in the chat forms a control token."""
        try:
            return self._escape(chat)
        except RecursionError:
            raise InvalidRequest("the chat's values are nested too deeply", "messages") from None
        except _NoPlaceholder:
            raise InvalidRequest(
                "a chat must leave most of the characters from U+20000 to U+2A6D6 unused",
                "messages",
            ) from None

    def _escape(self, chat: Conversation) -> EscapedPrompt | None:
        texts = [""]
        _collect([chat.messages, chat.tools, *chat.variables.values()], texts)
        given = "\0".join(texts)
        num_openers = sum(given.count(opener) for opener in self._openers if opener in given)
        if num_openers > MAX_OPENERS:
            raise InvalidRequest(
                f"a chat may have {MAX_OPENERS:,} of the characters that begin control tokens "
                f"({' '.join(sorted(self._openers))}); got {num_openers:,}",
                "messages",
            )
        if not num_openers:
            others = "\0".join(text for text in texts if text not in self._looked_up)
            if self._names.isdisjoint(self._first_word.findall(others)):
                return None

        # Hiding whole tokens alone changes least of what the template sees, so that is preferred.
        # Hiding every opener also finds a token that the template joins from several texts.
        placeholders = _Placeholders(given + self._source)
        whole = every = None
        if self.control.pattern.search(given):
            whole = self._render(chat, placeholders, self._hide_tokens)
        with suppress(InvalidRequest):  # the template insists on text that is no control token
            every = self._render(chat, placeholders, self._hide_openers)
        found = [each for each in (whole, every) if each and each.num_hidden > 0]
        return max(found, key=lambda each: each.num_hidden, default=None)

    def _render(
        self,
        chat: Conversation,
        placeholders: "_Placeholders",
        hide: Callable[[str, bool, "_Placeholders"], str],
    ) -> EscapedPrompt | None:
        def hidden(value: Any, is_reply: bool = False) -> Any:
            return _mapped(value, lambda text: hide(text, is_reply, placeholders))

        messages = []
        for message in chat.messages:
            words = _REPLY_FIELDS if message["role"] == "assistant" else ()
            fields = {hidden(key): hidden(x, key in words) for key, x in message.items()}
            messages.append(fields | {"role": message["role"]})  # which may be a control token
        variables = {name: hidden(value) for name, value in chat.variables.items()}
        changed = replace(chat, messages=messages, tools=hidden(chat.tools), variables=variables)
        if changed == chat:
            return None
        try:
            before, prefill = map(placeholders.unescape, changed.render())
        except InvalidRequest as error:
            raise InvalidRequest(placeholders.restore(str(error)), error.field) from None
        text, count = placeholders.restore(before + prefill), self.control.count_in_text
        return EscapedPrompt(text, (before, prefill), count(text) - count(before + prefill))

    def _hide_tokens(self, text: str, is_reply: bool, placeholders: "_Placeholders") -> str:
        def hide(found: re.Match[str]) -> str:
            if is_reply and found[0] in self._in_replies:
                return found[0]
            return "".join(placeholders[c] if c in self._openers else c for c in found[0])

        return self.control.pattern.sub(hide, text)

    def _hide_openers(self, text: str, is_reply: bool, placeholders: "_Placeholders") -> str:
        text = self._hide_tokens(text, is_reply, placeholders)
        word = self._first_word.match(f"\0{text}")
        if word and word[1] in self._names and text not in self._looked_up:
            at = word.start(1) - 1
            text = text[:at] + placeholders[text[at]] + text[at + 1 :]
        parts = self._reply_token.split(text) if is_reply else [text]
        for mark in self._marks:
            if mark in text:
                parts[::2] = [part.replace(mark, placeholders[mark]) for part in parts[::2]]
        return "".join(parts)


class _Placeholders(dict[str, str]):
    """Maps a character to a placeholder that the chat lacks, so that none can be forged."""

    def __init__(self, chat: str) -> None:
        super().__init__()
        self._chat = chat

    def __missing__(self, character: str) -> str:
        for _ in range(_ATTEMPTS):
            drawn = chr(secrets.choice(_PLACEHOLDERS))
            if not (drawn in self.values() or drawn in self._chat or _escaped(drawn) in self._chat):
                self[character] = drawn
                return drawn
        raise _NoPlaceholder

    def unescape(self, text: str) -> str:
        for placeholder in self.values():
            text = text.replace(_escaped(placeholder), placeholder)
        return text

    def restore(self, text: str) -> str:
        text = self.unescape(text)
        for character, placeholder in self.items():
            text = text.replace(placeholder, character)
        return text


class _NoPlaceholder(Exception):
    pass


def _escaped(character: str) -> str:
    return json.dumps(character)[1:-1]


def _collect(values: Collection[Any], texts: list[str]) -> None:
    for value in values:
        if isinstance(value, str):
            texts.append(value)
        elif isinstance(value, list | tuple):
            _collect(value, texts)
        elif isinstance(value, dict | Mapping):  # dict first, which is far quicker to tell
            _collect([*value, *value.values()], texts)


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    """A copy in which every string is changed, keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        items = [_mapped(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict | Mapping):
        return {_mapped(key, change): _mapped(item, change) for key, item in value.items()}
    return value
