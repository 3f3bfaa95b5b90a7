"""Control tokens give a prompt its structure, so a user's text must never be encoded as one."""

import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import groupby
from os.path import commonprefix

from tokenizers import AddedToken, Tokenizer

from headway.validation.values import well_formed

PIPE_DELIMITED = re.compile(r"<[|\N{FULLWIDTH VERTICAL LINE}][^<>]+[|\N{FULLWIDTH VERTICAL LINE}]>")
"""The shape of <|im_end|>, which no vocabulary gives to an ordinary word."""


def is_markup(token: str, template: str) -> bool:
    """Whether an added token is a control token, though it is not marked special.

    Vocabularies also add words, runs of spaces and HTML tags, which are text to the model.
    """
    if PIPE_DELIMITED.fullmatch(token):
        return True
    return token in template and any(map(str.isalpha, token)) and bool(re.search(r"[^\w\s]", token))


class ControlTokens:
    """Finds a tokenizer's control tokens in text, and encodes text without them. Thread-safe."""

    def __init__(self, tokenizer: Tokenizer, tokens: Mapping[int, AddedToken]) -> None:
        self._tokenizer = tokenizer
        self._tokens = tokens
        self._normalizes = tokenizer.normalizer is not None
        self._sentinel = f"<{secrets.token_hex(16)}>"
        self.ids = {token.content: i for i, token in tokens.items()}
        self.pattern = re.compile(_any_of(self.ids) if tokens else "(?!)")
        """Matches the longest control token at each position, as the tokenizer does."""
        self._context_free = {
            token.content
            for token in tokens.values()
            if not (token.lstrip or token.single_word or (token.normalized and self._normalizes))
        }
        """The tokens that are found whatever precedes them, and that leave that text as it is."""

    def starts(self, text: str) -> tuple[int, ...]:
        return tuple(found.start() for found in self.pattern.finditer(text))

    def cuts(self, text: str) -> list[int]:
        """Where `text` may be cut, so that its pieces encode as the whole of it does."""
        found = self.pattern.finditer(text)
        return [each.start() for each in found if each[0] in self._context_free]

    def count_in_text(self, text: str) -> int:
        return len(self.pattern.findall(text))

    def count_in_ids(self, ids: Iterable[int]) -> int:
        return sum(map(self._tokens.__contains__, ids))

    def has_normalized_token(self, text: str, ids: Iterable[int]) -> bool:
        """Whether normalising `text`, as by lowercasing it, produced a control token in `ids`."""
        return self._normalizes and self.count_in_ids(ids) > self.count_in_text(text)

    def encode(self, text: str, trusted: str) -> list[int]:
        """Encodes `text`, with control tokens only at the positions where `trusted` has them.

        Any other control token in `text` is encoded as ordinary text.
        """
        ids: list[int] = []
        start, last = 0, None
        for found in self.pattern.finditer(trusted):
            token = self.ids[found[0]]
            ids += self._encode_between(last, text[start : found.start()], token)
            ids.append(token)
            start, last = found.end(), token
        return ids + self._encode_between(last, text[start:], None)

    def _encode_between(self, before: int | None, text: str, after: int | None) -> list[int]:
        text = well_formed(text)
        if before is not None and self._tokens[before].rstrip:
            text = text.lstrip()
        if after is not None and self._tokens[after].lstrip:
            text = text.rstrip()
        plain, real_ids = self._plain
        # Some tokenizers add a space only at the very start of a prompt. Later text is therefore
        # encoded after a sentinel token, which is then dropped.
        sentinel = "" if before is None else self._sentinel
        (encoding,) = plain.encode_batch_fast([sentinel + text], add_special_tokens=False)
        ids = [real_ids.get(token, token) for token in encoding.ids[bool(sentinel) :]]
        # A control token may also be an ordinary word of the vocabulary, and is then split into
        # characters. The unknown token is kept where it stands for a word that is missing.
        for token in self._tokens.keys() & ids:
            piece = self._tokens[token].content
            if piece in (plain.normalizer.normalize_str(text) if plain.normalizer else text):
                parts = [part.id for character in piece for part in plain.model.tokenize(character)]
                ids = [i for each in ids for i in (parts if each == token else [each])]
        return ids

    @cached_property
    def _plain(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer with no control tokens, and a map from its added tokens' ids to real ids."""
        whole = self._tokenizer
        plain = Tokenizer(whole.model)  # the vocabulary is shared, not copied
        plain.normalizer, plain.pre_tokenizer = whole.normalizer, whole.pre_tokenizer
        kept = {
            i: token
            for i, token in whole.get_added_tokens_decoder().items()
            if i not in self._tokens and not token.special
        }
        plain.add_tokens([*kept.values(), AddedToken(self._sentinel, normalized=False)])
        real_ids = {token.content: i for i, token in kept.items()}
        added = plain.get_added_tokens_decoder()
        return plain, {i: real_ids.get(token.content, i) for i, token in added.items()}


def _any_of(words: Iterable[str]) -> str:
    """A pattern in the shape of a trie, since a vocabulary may have thousands that begin alike."""
    branches, is_optional = [], False
    for first, group in groupby(sorted(words), key=lambda word: word[:1]):
        alike = list(group)
        if not first:
            is_optional = True
            continue
        shared = commonprefix(alike)  # noqa: RUF071 - by character is what is meant
        rest = _any_of(word[len(shared) :] for word in alike) if len(alike) > 1 else ""
        branches.append(re.escape(shared) + rest)
    return f"(?:{'|'.join(branches)}){'?' * is_optional}"
