"""llguidance, as a worker uses it."""

import json
import re
from collections.abc import Collection

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from headway.checkpoints import Tokenizer
from headway.engine.grammars.messages import Place
from headway.engine.structured_outputs import GrammarDefinition

SLICES = [r'[^"\\\x00-\x1F\x7F]{1,10}', r'[^"\\\x00-\x1F\x7F]{1,30}']
"""Sets of tokens that a mask can allow at once, inside a JSON string. Each takes about 70 bytes for
every token of the vocabulary, and llguidance's other two save next to no time."""


class Compiler:
    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Collection[int]) -> None:
        view = _Vocabulary(tokenizer, sorted(t for t in eos_token_ids if t < tokenizer.num_tokens))
        self._vocabulary = LLTokenizer(
            TokenizerWrapper(view), eos_token=view.eos_token_ids, slices=SLICES
        )
        view.tokens.clear()  # it has copied them, and keeps the view only to call it

    def compile(self, definition: GrammarDefinition) -> LLMatcher:
        text, limits = json.dumps({"grammars": definition}), LLParserLimits(verbose_errors=False)
        return LLMatcher(self._vocabulary, text, log_level=0, limits=limits)

    def fault(self, definition: GrammarDefinition) -> str | None:
        return place_of(self.compile(definition)).problem


def place_of(matcher: LLMatcher) -> Place:
    allowed = b"" if matcher.is_stopped() else matcher.compute_bitmask()
    if not matcher.is_error():
        return Place(allowed, matcher.is_stopped())
    # Its messages go on to quote the whole grammar.
    cause = re.split(r"\n\s*(?:\d+ \||<non-verbose)", matcher.get_error())[0]
    words = cause.partition(". Enable '")[0].split()
    problem = " ".join(word[:60] for word in words)[:400]
    return Place(problem="no text satisfies it" if problem == "NoExtensionBias" else problem)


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
