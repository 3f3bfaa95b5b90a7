"""Builds the tokenizer that transformers' `AutoTokenizer` would build from a checkpoint's files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field
from tokenizers import AddedToken, Tokenizer

from headway.checkpoints.source import Source, damaged, read_object
from headway.checkpoints.tokenizer_classes import (
    PRE_TOKENIZERS,
    TokenizerClass,
    TokenizerOptions,
    choose_class,
)
from headway.exceptions import CheckpointError
from headway.models.families import find_family
from headway.models.parsing import ConfigModel, parse

_CONFIG, _MAP, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_STANDARD_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
"""Special tokens that the vocabulary lacks are given ids in this order."""
_MIN_TEKKEN_TOKENS = 100_000
"""Mistral's smaller vocabularies are SentencePiece ones, which have no pattern to fix."""


class TokenEntry(ConfigModel):
    """An added or special token, as the config files state it."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False

    def added(self, *, special: bool = False) -> AddedToken:
        fields = self.model_dump(exclude={"special"}, exclude_none=True)
        return AddedToken(**fields, special=special or self.special)


@dataclass(frozen=True)
class TokenizerConfig:
    """tokenizer_config.json and the older files beside it, merged as transformers merges them."""

    tokenizer_class: TokenizerClass
    options: TokenizerOptions
    named_tokens: Mapping[str, TokenEntry]
    """By the names that templates use, such as "bos_token"."""
    extra_tokens: list[TokenEntry]
    """The special tokens that have no name."""
    added_tokens: Mapping[int, TokenEntry]
    lists_all_added_tokens: bool
    """If False, the added tokens of tokenizer.json apply too, and take precedence."""
    end_tokens: frozenset[str]
    """Each file's `eos_token`."""
    chat_templates: Mapping[str, str]
    """By name, such as "default"."""

    @property
    def special_tokens(self) -> dict[str, str]:
        return {name: token.content for name, token in self.named_tokens.items()}

    @property
    def has_segments(self) -> bool:
        """Whether the model is told which text of a pair each token is from."""
        names = self.options.model_input_names
        return self.tokenizer_class.has_segments if names is None else "token_type_ids" in names


class _NamedTemplate(ConfigModel):
    name: str
    template: str


class _ModelConfigFile(ConfigModel):
    model_type: str | None = None
    tokenizer_class: str | None = None


class _ExtraTokens(ConfigModel):
    extra_special_tokens: list[TokenEntry | str] | dict[str, TokenEntry | str] | None = None
    additional_special_tokens: list[TokenEntry | str] | None = None


class _TokenizerConfigFile(_ExtraTokens):
    tokenizer_class: str | None = None
    auto_map: object = None
    added_tokens_decoder: dict[int, TokenEntry] | None = None
    chat_template: list[_NamedTemplate] | str = Field(default_factory=list)


class _AddedTokensFile(ConfigModel):
    ids: dict[str, int]


def read_tokenizer_config(source: Source) -> TokenizerConfig:
    model = parse(_ModelConfigFile, read_object(source.require("config.json")), "config.json")
    fields = read_object(source.find(_CONFIG))
    given = {name: value for name, value in fields.items() if value is not None}
    config = parse(_TokenizerConfigFile, given, _CONFIG)
    stated_class = config.tokenizer_class or model.tokenizer_class
    family = find_family(model.model_type)
    chosen = choose_class(family, stated_class, has_code=bool(config.auto_map))

    named, extra = _named_tokens(fields, config, _CONFIG), _extra_tokens(config)
    ends = [named.get("eos_token")]
    added = config.added_tokens_decoder
    if added is None:  # only then do the older files apply, and they take precedence
        older = read_object(source.find_supplement(_MAP))
        lists = parse(_ExtraTokens, older, _MAP)
        named |= {k: v and _as_special(v) for k, v in _named_tokens(older, lists, _MAP).items()}
        if lists.extra_special_tokens or not extra:
            extra += map(_as_special, _extra_tokens(lists))
        special = {token.content for token in (*named.values(), *extra) if token}
        listed = {"ids": read_object(source.find_supplement(_ADDED))}
        ids = parse(_AddedTokensFile, listed, _ADDED).ids
        added = {i: TokenEntry(content=text, special=text in special) for text, i in ids.items()}

    defaults = {name: _token(text) for name, text in chosen.special_tokens.items()}
    named = dict.fromkeys(_STANDARD_NAMES) | defaults | named
    options = parse(TokenizerOptions, given, _CONFIG)
    if not (family and family.may_fix_tokenizer_regex):
        options = options.model_copy(update={"fix_mistral_regex": False})
    templates = config.chat_template
    return TokenizerConfig(
        chosen,
        options,
        {name: token for name, token in named.items() if token},
        extra,
        added,
        lists_all_added_tokens=config.added_tokens_decoder is not None,
        end_tokens=frozenset(token.content for token in (*ends, named["eos_token"]) if token),
        chat_templates=(
            {"default": templates}
            if isinstance(templates, str)
            else {each.name: each.template for each in templates}
        ),
    )


def _named_tokens(
    fields: Mapping[str, Any], lists: _ExtraTokens, where: str
) -> dict[str, TokenEntry | None]:
    """The named special tokens. None is a null, which removes the class's default token."""
    named: dict[str, TokenEntry | None] = {}
    for name, value in fields.items():
        if name.endswith("_token") and isinstance(value, str | dict | None):
            stated = parse(TokenEntry, value, where) if isinstance(value, dict) else value
            named[name] = _token(stated) if stated else None
    if isinstance(lists.extra_special_tokens, dict):
        named |= {name: _token(token) for name, token in lists.extra_special_tokens.items()}
    return named


def _extra_tokens(lists: _ExtraTokens) -> list[TokenEntry]:
    extra = lists.extra_special_tokens if isinstance(lists.extra_special_tokens, list) else None
    return list(map(_token, extra or lists.additional_special_tokens or ()))


def _token(stated: TokenEntry | str) -> TokenEntry:
    return TokenEntry(content=stated, special=True) if isinstance(stated, str) else stated


def _as_special(token: TokenEntry) -> TokenEntry:
    return token.model_copy(update={"special": True})


def read_tokenizer_file(path: Path, vocab_size: int) -> Tokenizer:
    data = path.read_bytes()
    try:
        tokenizer = Tokenizer.from_str(data.decode(json.detect_encoding(data)))
    except Exception as error:  # the library raises nothing narrower
        raise damaged(path, error) from error
    if not (size := tokenizer.get_vocab_size(with_added_tokens=False)):
        raise damaged(path, "it has no tokens")
    if size > vocab_size:
        raise CheckpointError(
            f"tokenizer.json has {size} tokens and the model only {vocab_size}; check that "
            "they belong together"
        )
    return tokenizer


def apply_config(file: Tokenizer, config: TokenizerConfig, vocab_size: int) -> Tokenizer:
    """Applies `config` to the tokenizer of tokenizer.json. `file` must not be used afterwards."""
    chosen, names = config.tokenizer_class, config.special_tokens
    tokenizer = file
    added = {i: token.added() for i, token in config.added_tokens.items()}
    if not config.lists_all_added_tokens:
        added |= file.get_added_tokens_decoder()
    is_tekken = file.get_vocab_size(with_added_tokens=False) > _MIN_TEKKEN_TOKENS
    if is_rebuilt := chosen.fits(file):
        tokenizer = Tokenizer(file.model)
        tokenizer.normalizer, tokenizer.post_processor = file.normalizer, file.post_processor
        chosen.rebuild(tokenizer, config.options, names.get("unk_token"))
    elif config.options.fix_mistral_regex and is_tekken:
        tokenizer.pre_tokenizer = PRE_TOKENIZERS["tekken"].pre_tokenizer()

    _add(tokenizer, _tokens_to_add(tokenizer, added, config), vocab_size)
    if is_rebuilt and chosen.resets_special_tokens:
        special = (*config.named_tokens.values(), *config.extra_tokens)
        _add(tokenizer, [AddedToken(token.content, special=True) for token in special], vocab_size)
    if is_rebuilt and chosen.post_processor:
        first, last, create = chosen.post_processor
        cls, sep = _find(tokenizer, config, first), _find(tokenizer, config, last)
        tokenizer.post_processor = create(sep, cls)
    tokenizer.encode_special_tokens = config.options.split_special_tokens
    return tokenizer


def _tokens_to_add(
    tokenizer: Tokenizer, listed: Mapping[int, AddedToken], config: TokenizerConfig
) -> list[AddedToken]:
    """The listed tokens that `tokenizer` lacks or has with other options, then the special ones."""
    present = tokenizer.get_added_tokens_decoder().values()
    unchanged = set(map(repr, present))
    tokens = [listed[i] for i in sorted(listed) if repr(listed[i]) not in unchanged]
    named = set(config.special_tokens.values())
    for token in tokens:
        token.special |= token.content in named
    known = {token.content for token in (*present, *tokens)}
    for stated in (*config.named_tokens.values(), *config.extra_tokens):
        if stated.content not in known:
            tokens.append(stated.added(special=stated.content in named))
    return tokens


def _add(tokenizer: Tokenizer, tokens: list[AddedToken], vocab_size: int) -> None:
    """A token that the model would have no row for is left out, so that it stays text."""
    highest = max(tokenizer.get_added_tokens_decoder(), default=0)
    room = vocab_size - max(highest + 1, tokenizer.get_vocab_size(with_added_tokens=False))
    new = dict.fromkeys(x.content for x in tokens if tokenizer.token_to_id(x.content) is None)
    left_out = set(list(new)[max(room, 0) :])
    tokenizer.add_tokens([token for token in tokens if token.content not in left_out])


def _find(tokenizer: Tokenizer, config: TokenizerConfig, name: str) -> tuple[str, int]:
    text = config.special_tokens.get(name, "")
    if (token := tokenizer.token_to_id(text)) is None:
        raise CheckpointError(
            f"the tokenizer's {name} is {text!r:.60}, which the model lacks; correct it in "
            "tokenizer_config.json"
        )
    return text, token
