"""Renders a reply that is a list of choices, as chat and plain completions are, with logprobs."""

import codecs
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Protocol

from headway.backends.sampling import TokenLogprobs
from headway.checkpoints.tokenizer import Tokenizer
from headway.engine.messages import Delta, Request
from headway.engine.request_limits import prompt_logprob_values
from headway.protocols.parsing import Json
from headway.protocols.renderer import LanguageModel, Reply, ReplyIdentity


class Choice(Protocol):
    """Renders one request's deltas as an entry of `choices`."""

    @property
    def request(self) -> Request: ...

    @property
    def reasoning_tokens(self) -> int: ...

    def opening(self) -> Json | None:
        """What a stream says about this choice before its first delta, if anything."""

    def chunk(self, delta: Delta, stamp: ReplyIdentity) -> Json: ...

    def whole(self, deltas: Sequence[Delta], stamp: ReplyIdentity) -> Json: ...


@dataclass(frozen=True)
class Envelope:
    """How a format labels its replies."""

    id_prefix: str
    whole: str
    chunk: str


class Generation(Reply):
    def __init__(
        self,
        envelope: Envelope,
        choices: Sequence[Choice],
        *,
        n: int,
        include_usage: bool,
    ) -> None:
        """`choices` holds `n` in a row for each prompt."""
        self._envelope = envelope
        self._choices = {choice.request.id: choice for choice in choices}
        self._requests = [choice.request for choice in choices]
        self._include_usage = include_usage
        self._usage = _Usage(self._requests[::n])
        self.prompt_tokens = self._usage.prompt_tokens
        self.prompt_logprob_values = prompt_logprob_values(self._requests)

    async def whole(self, engine: LanguageModel, stamp: ReplyIdentity) -> Json:
        head = self._head(self._envelope.whole, stamp)
        pending: dict[str, list[Delta]] = {request_id: [] for request_id in self._choices}
        finished: dict[str, Json] = {}
        async with aclosing(engine.generate(self._requests)) as arrivals:
            async for deltas in arrivals:
                self._usage.count(deltas)
                for delta in deltas:
                    request_id = delta.request_id
                    pending[request_id].append(delta)
                    if delta.is_last:
                        choice = self._choices[request_id]
                        finished[request_id] = choice.whole(pending.pop(request_id), stamp)
        choices = [finished[request_id] for request_id in self._choices]
        return {**head, "choices": choices, "usage": self._usage.render(self._choices.values())}

    async def chunks(
        self, engine: LanguageModel, stamp: ReplyIdentity
    ) -> AsyncGenerator[list[Json], None]:
        head = self._head(self._envelope.chunk, stamp)
        if self._include_usage:
            head["usage"] = None
        choices = self._choices
        entries = [entry for choice in choices.values() if (entry := choice.opening())]
        async with aclosing(engine.generate(self._requests)) as arrivals:
            async for deltas in arrivals:
                self._usage.count(deltas)
                entries += [choices[delta.request_id].chunk(delta, stamp) for delta in deltas]
                yield [{**head, "choices": [entry]} for entry in entries]
                entries = []
        if self._include_usage:
            yield [{**head, "choices": [], "usage": self._usage.render(self._choices.values())}]

    def _head(self, kind: str, stamp: ReplyIdentity) -> Json:
        return {
            "id": self._envelope.id_prefix + stamp.token,
            "object": kind,
            "created": stamp.created,
            "model": stamp.model,
        }


class _Usage:
    """A prompt counts once, however many choices continue it."""

    def __init__(self, one_for_each_prompt: Sequence[Request]) -> None:
        self.prompt_tokens = sum(len(request.prompt) for request in one_for_each_prompt)
        self._unseen = {request.id for request in one_for_each_prompt}
        self._cached_tokens = 0
        self._completion_tokens = 0

    def count(self, deltas: Sequence[Delta]) -> None:
        for delta in deltas:
            self._completion_tokens += delta.token is not None
            if delta.request_id in self._unseen:  # later deltas may be another replica's
                self._unseen.remove(delta.request_id)
                self._cached_tokens += delta.cached_tokens

    def render(self, choices: Iterable[Choice]) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self.prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": sum(choice.reasoning_tokens for choice in choices)
            },
        }


def token_text(tokenizer: Tokenizer, token: int) -> str:
    r"""Parts of characters are escaped, as in "\xe2\x80", so that such tokens stay distinct."""
    return tokenizer.token_bytes(token).decode(errors="backslashreplace")


def _reply_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """What a token adds to a reply, in which special tokens are not written out."""
    return b"" if token in tokenizer.special_tokens else tokenizer.token_bytes(token)


def chat_logprobs(tokenizer: Tokenizer, entries: Iterable[TokenLogprobs]) -> Json:
    def render(token: int, logprob: float) -> Json:
        return {
            "token": token_text(tokenizer, token),
            "logprob": logprob,
            "bytes": list(_reply_bytes(tokenizer, token)),
        }

    content = [
        {**render(entry.token, entry.logprob), "top_logprobs": [render(*top) for top in entry.top]}
        for entry in entries
    ]
    return {"content": content, "refusal": None}


class LogprobColumns:
    """Collects one completion's logprobs. Offsets count characters from the start of its text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0
        self._rows: list[tuple[int, TokenLogprobs | None, int]] = []  # token, entry, offset

    def add_prompt(
        self, text: str, tokens: Sequence[int], entries: Sequence[TokenLogprobs]
    ) -> None:
        """Nothing predicts a prompt's first token, so `entries` starts at its second."""
        pieces = [self._decoder.decode(self._tokenizer.token_bytes(token)) for token in tokens]
        self._decoder.reset()
        # The tokens may spell more than was sent: a BOS, or a space before the first word.
        offset = -max("".join(pieces).find(text), 0)
        for token, entry, piece in zip(tokens, [None, *entries], pieces, strict=True):
            self._rows.append((token, entry, min(max(offset, 0), len(text))))
            offset += len(piece)
        self._offset = len(text)

    def add_output(self, entry: TokenLogprobs) -> None:
        self._rows.append((entry.token, entry, self._offset))
        self._offset += len(self._decoder.decode(_reply_bytes(self._tokenizer, entry.token)))

    def take(self) -> Json:
        """The rows added since the last call."""
        rows, self._rows = self._rows, []
        return {
            "tokens": [token_text(self._tokenizer, token) for token, _, _ in rows],
            "token_logprobs": [entry and entry.logprob for _, entry, _ in rows],
            "top_logprobs": [entry and self._top(entry) for _, entry, _ in rows],
            "text_offset": [offset for _, _, offset in rows],
        }

    def _top(self, entry: TokenLogprobs) -> dict[str, float]:
        """The likeliest tokens, and the actual one if it is not among them."""
        top: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token, entry.logprob)):
            top.setdefault(token_text(self._tokenizer, token), logprob)
        return top
