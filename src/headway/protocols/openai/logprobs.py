"""Logprobs in OpenAI's two shapes: a list of objects for chat, and columns for completions."""

import codecs
from collections.abc import Iterable, Sequence

from headway.backends.sampling import TokenLogprobs
from headway.checkpoints.tokenizer import Tokenizer
from headway.protocols.parsing import Json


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
