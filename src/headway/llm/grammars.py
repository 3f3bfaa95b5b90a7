"""Compiles grammars on the caller's side, and follows a reply through one in the engine."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from functools import cached_property, lru_cache
from threading import Lock
from typing import TYPE_CHECKING, Any

from headway.checkpoints import Tokenizer
from headway.exceptions import InvalidRequest
from headway.llm.chat import ChatPrompt
from headway.llm.structured import StructuredOutputsParams
from headway.llm.thinking import Thinking
from headway.urgency import Urgency

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

CACHED_GRAMMARS = 256
SLICES = [r'[^"\\\x00-\x1F\x7F]{1,10}', r'[^"\\\x00-\x1F\x7F]{1,30}']
"""Sets of tokens that a mask can allow at once, inside a JSON string. Each takes about 70 bytes for
every token of the vocabulary, and llguidance's other two save next to no time."""

Definition = Sequence[Mapping[str, Any]]
"""llguidance's grammars. The first is the reply's, and may name the others."""


class Guide:
    """One reply's place in its grammar. `Grammars.compile` gives one to copy."""

    def __init__(self, matcher: "LLMatcher", field: str) -> None:
        self._matcher = matcher
        self._field = field
        self._position = 0
        self.allowed = matcher.compute_bitmask()
        """A bit for each token that may come next, the lowest id first."""

    def copy(self) -> "Guide":
        twin = copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    @property
    def is_complete(self) -> bool:
        """Whether nothing more may follow."""
        return self._matcher.is_stopped()

    def follow(self, tokens: Sequence[int], start: int) -> InvalidRequest | None:
        """Catches up with the reply, which is `tokens` from `start` on."""
        if fresh := list(tokens[start + self._position :]):
            self._position += len(fresh)
            self._matcher.consume_tokens(fresh)
            if not self._matcher.is_stopped():
                self.allowed = self._matcher.compute_bitmask()
        return self.error()

    def error(self) -> InvalidRequest | None:
        if not self._matcher.is_error():
            return None
        # Its messages go on to quote the whole grammar.
        cause = re.split(r"\n\s*(?:\d+ \||<non-verbose)", self._matcher.get_error())[0]
        words = cause.partition(". Enable '")[0].split()
        problem = " ".join(word[:60] for word in words)[:400]
        problem = "no text satisfies it" if problem == "NoExtensionBias" else problem
        return InvalidRequest(f"{self._field} cannot be followed: {problem}", self._field)


class Grammars:
    """Any thread may use it. Compiling blocks, without the GIL."""

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._eos_token_ids = sorted(t for t in eos_token_ids if t < tokenizer.num_tokens)
        self._building = Lock()
        self._compiled = lru_cache(CACHED_GRAMMARS)(self._compile)

    def guide(
        self, chat: ChatPrompt | None, shape: StructuredOutputsParams | None, urgency: Urgency
    ) -> Guide | None:
        """For a reply that has a shape or tools."""
        from headway.llm.chat_grammar import chat_grammar

        if chat and (chat.use or (shape and chat.thinking is not Thinking.NEVER)):
            grammar = chat_grammar(chat, shape, self)
            return self.compile(grammar, "structured_outputs" if shape else "tools")
        return self.compile([shape._definition()], "structured_outputs") if shape else None

    def compile(self, definition: Definition, field: str) -> Guide:
        """`field` is what an error blames."""
        return self._compiled(json.dumps({"grammars": definition}), field)

    def vocabulary(self) -> "LLTokenizer":
        """The first call holds the GIL for about 3 µs a token."""
        with self._building:
            return self._vocabulary

    def _compile(self, text: str, field: str) -> Guide:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        guide = Guide(LLMatcher(self.vocabulary(), text, log_level=0, limits=limits), field)
        if error := guide.error():
            raise error
        return guide

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        view = _Vocabulary(self._tokenizer, self._eos_token_ids)
        built = LLTokenizer(TokenizerWrapper(view), eos_token=view.eos_token_ids, slices=SLICES)
        view.tokens.clear()  # it has copied them, and keeps the view only to call it
        return built


class _Vocabulary:
    """A tokenizer as llguidance asks for one, so that both read each token as the same bytes."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self.tokens = [*tokenizer.all_token_bytes(), b"<end>"]  # which stands in if there is no EOS
        self.eos_token_ids = eos_token_ids or [tokenizer.num_tokens]
        self.eos_token_id = self.eos_token_ids[0]
        special = {*tokenizer.special_tokens, *self.eos_token_ids, tokenizer.num_tokens}
        self.special_token_ids = sorted(token for token in special if token < len(self.tokens))
        self._of_byte = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: str) -> list[int]:
        """Ordinary tokens that spell exactly `text`, which the grammar leaves no choice about."""
        data, spelled = text.encode(), b""
        # A tokenizer may put a space before a text, so something else goes first and is dropped.
        tokens = self._tokenizer.encode(f"\x02{text}", add_special_tokens=False)
        start = len(tokens)
        while start and len(spelled) < len(data):
            start -= 1
            spelled = self._tokenizer.token_bytes(tokens[start]) + spelled
        if spelled == data and self._tokenizer.special_tokens.isdisjoint(tokens):
            return tokens[start:]
        return [self._of_byte[byte] for byte in data if byte in self._of_byte]
