"""Sends Responses and Messages as chats to an upstream engine that turns out to lack them."""

import logging
from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import TypeVar

from headway.exceptions import UpstreamError
from headway.hosting.upstream.chat_replies import ChatReplyReader
from headway.hosting.upstream.chat_requests import portable_chat, with_joined_turns, without_refused
from headway.hosting.upstream.replies import prompt_tokens
from headway.hosting.upstream.retries import ErrorClassifier
from headway.protocols.body_types import BODY_TYPES
from headway.protocols.parsing import parse_body
from headway.protocols.renderer import ReplyIdentity
from headway.protocols.segments import ReplyTranslator, SegmentWriter
from headway.protocols.translation import TranslatedBody
from headway.validation.values import Json

T = TypeVar("T")

logger = logging.getLogger("headway.serve")

_TRANSLATED = {name: kind for name, kind in BODY_TYPES.items() if issubclass(kind, TranslatedBody)}
_ENGINE_OPTIONS = {"chat_template_kwargs", "thinking_token_budget"}
"""Neither API has these, so a client that gives one by name gets the engine's refusal of it."""


class ReplyAdapter:
    """Turns what the engine sent into what the caller gets. This one changes nothing."""

    def whole(self, reply: object) -> object:
        return reply

    def events(self, chunks: list[Json]) -> list[Json]:
        """An empty list of chunks is the end of the stream."""
        return chunks


class _ChatAdapter(ReplyAdapter):
    def __init__(self, writer: SegmentWriter, chat: Json) -> None:
        self._prefill = chat["messages"][-1]["content"] if "continue_final_message" in chat else ""
        self._reader = ChatReplyReader()
        self._translator = ReplyTranslator(writer)

    def whole(self, reply: object) -> object:
        return self._translator.whole(self._reader.whole(reply, self._prefill))

    def events(self, chunks: list[Json]) -> list[Json]:
        own = self._reader.chunks(chunks) if chunks else self._reader.last_chunks()
        return self._translator.events(own)


class _CountAdapter(ReplyAdapter):
    """The usage of a reply of one token is the only exact count that every engine gives."""

    def whole(self, reply: object) -> object:
        if not (count := prompt_tokens(reply)[0]):
            raise UpstreamError("the upstream does not count a prompt's tokens", 501)
        return {"input_tokens": count}


class ChatFallback:
    """Tries a request's own route first, until a chat has answered in that route's place."""

    def __init__(self, errors: ErrorClassifier) -> None:
        self._errors = errors
        self._lacking: set[tuple[str, str]] = set()  # a method and a model

    def wrap(
        self, send: Callable[[str, Json], Awaitable[T]], method: str, body: Json, *, probes: bool
    ) -> Callable[[], Awaitable[tuple[T, ReplyAdapter]]]:
        """One request's attempt, with its errors classified. `send` takes a method and a body."""
        model = body["model"]
        as_it_is = self._errors.wrap(partial(send, method, body), method, model, probes=probes)
        translated = partial(_send_as_chat, send, method, body)
        as_chat = self._errors.wrap(translated, "chat", model, probes=probes)

        async def attempt() -> tuple[T, ReplyAdapter]:
            if (method, model) not in self._lacking:
                try:
                    return await as_it_is(), ReplyAdapter()
                except UpstreamError as error:
                    lacks_route = self._errors.lacks_route(error, method, model)
                    if not (lacks_route and method in _TRANSLATED):
                        raise
            answer = await as_chat()
            self._lacking.add((method, model))
            return answer

        return attempt


async def _send_as_chat(
    send: Callable[[str, Json], Awaitable[T]], method: str, body: Json
) -> tuple[T, ReplyAdapter]:
    translation = parse_body(_TRANSLATED[method], body).translate()
    writer = translation.new_writer(ReplyIdentity.new(body["model"]))
    chat = portable_chat(translation.chat)
    adapter = _CountAdapter() if method == "count_tokens" else _ChatAdapter(writer, chat)
    kept = {name for name in _ENGINE_OPTIONS if body.get(name) is not None}
    dropped: list[str] = []
    while True:
        try:
            answer = await send("chat", with_joined_turns(chat))
        except UpstreamError as error:
            blamed, chat = without_refused(chat, error, kept)
            dropped.append(blamed)
        else:
            for blamed in dropped:
                _warn_once(body["model"], blamed)
            return answer, adapter


@cache
def _warn_once(model: str, blamed: str) -> None:
    logger.warning("The upstream refused %s for %s, so a request went without", blamed, model)
