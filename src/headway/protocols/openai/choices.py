"""Renders a reply that is a list of choices, as chat and plain completions are, with logprobs."""

import codecs
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from headway.backends.sampling import TokenLogprobs
from headway.checkpoints.tokenizer import Tokenizer
from headway.engine.messages import Delta, Request
from headway.protocols.renderer import ReplyIdentity, ReplyRenderer
from headway.validation.values import Json


@dataclass
class Choice(ABC):
    """Renders one request's deltas as an entry of `choices`."""

    index: int
    request: Request
    tokenizer: Tokenizer

    def reasoning_tokens(self) -> int:
        return 0

    def opening(self) -> Json | None:
        """What a stream says about this choice before its first delta, if anything."""
        return None

    def chunk(self, delta: Delta, reply_id: str) -> Json:
        return self.whole((delta,), reply_id)

    @abstractmethod
    def whole(self, deltas: Sequence[Delta], reply_id: str) -> Json: ...


class ReplyLabels(NamedTuple):
    """The prefix of a reply's `id`, and its `object` when it is whole and when it is a chunk."""

    id_prefix: str
    whole: str
    chunk: str


class ChoicesRenderer(ReplyRenderer):
    def __init__(
        self, labels: ReplyLabels, choices: Sequence[Choice], *, n: int, include_usage: bool
    ) -> None:
        """`choices` holds `n` in a row for each prompt."""
        self.requests = [choice.request for choice in choices]
        # A prompt counts once, however many choices continue it.
        self.prompt_tokens = sum(len(request.prompt) for request in self.requests[::n])
        self._uncounted_prompts = {request.id for request in self.requests[::n]}
        self._cached_tokens = self._completion_tokens = self._num_finished = 0
        self._labels = labels
        self._choices = {choice.request.id: choice for choice in choices}
        self._include_usage = include_usage
        self._openings = [entry for choice in choices if (entry := choice.opening())]
        self._collected = defaultdict[str, list[Delta]](list)  # by unfinished request
        self._finished: dict[str, Json] = {}  # by request

    def start(self, identity: ReplyIdentity) -> None:
        self._reply_id = identity.id
        self._head = {
            "id": self._labels.id_prefix + identity.id,
            "object": self._labels.chunk,
            "created": identity.created,
            "model": identity.model,
        }

    def chunks(self, deltas: Sequence[Delta]) -> list[Json]:
        head = self._head | {"usage": None} if self._include_usage else self._head
        entries, self._openings = self._openings, []
        for delta in deltas:
            self._count(delta)
            entries.append(self._choices[delta.request_id].chunk(delta, self._reply_id))
        chunks = [{**head, "choices": [entry]} for entry in entries]
        if self._include_usage and self._num_finished == len(self.requests):
            chunks.append({**head, "choices": [], "usage": self._usage()})
        return chunks

    def collect(self, deltas: Sequence[Delta]) -> None:
        """Renders each choice as it ends, so that a large reply does not stall the event loop."""
        for delta in deltas:
            self._count(delta)
            self._collected[id := delta.request_id].append(delta)
            if delta.is_last:
                choice = self._choices[id]
                self._finished[id] = choice.whole(self._collected.pop(id), self._reply_id)

    def whole(self) -> Json:
        return self._head | {
            "object": self._labels.whole,
            "choices": [self._finished[request_id] for request_id in self._choices],
            "usage": self._usage(),
        }

    def _count(self, delta: Delta) -> None:
        self._completion_tokens += delta.token is not None
        self._num_finished += delta.finish_reason is not None
        # Only a request's first delta counts, since a resumed one reports another replica's cache.
        if delta.request_id in self._uncounted_prompts:
            self._uncounted_prompts.remove(delta.request_id)
            self._cached_tokens += delta.cached_tokens

    def _usage(self) -> Json:
        reasoning = sum(choice.reasoning_tokens() for choice in self._choices.values())
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self.prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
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
        # The tokens may decode to more than was sent: a BOS, or a space before the first word.
        offset = -max("".join(pieces).find(text), 0)
        for token, entry, piece in zip_longest(tokens, [None, *entries], pieces):
            self._rows.append((token, entry, min(max(offset, 0), len(text))))
            offset += len(piece)
        self._offset = len(text)

    def add_output(self, token: int, entry: TokenLogprobs | None) -> None:
        self._rows.append((token, entry, self._offset))
        self._offset += len(self._decoder.decode(_reply_bytes(self._tokenizer, token)))

    def take(self) -> Json:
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
