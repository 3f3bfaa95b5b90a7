"""Makes the tokenizer that transformers' `AutoTokenizer` would make of a checkpoint's files."""

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from headway.checkpoints.gguf.pretokenizers import SPLITTINGS
from headway.checkpoints.source import damaged
from headway.checkpoints.tokenizer_config import TokenizerConfig
from headway.exceptions import CheckpointError

_LEAST_TEKKEN_TOKENS = 100_000
"""Mistral's smaller vocabularies are SentencePiece ones, which have no pattern to fix."""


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


def configured(file: Tokenizer, config: TokenizerConfig, vocab_size: int) -> Tokenizer:
    """What tokenizer.json becomes under the other files. `file` is of no use afterwards."""
    chosen, names = config.tokenizer_class, config.special_tokens
    tokenizer = file
    added = {i: token.added() for i, token in config.added_tokens.items()}
    if not config.lists_all_added_tokens:
        added |= file.get_added_tokens_decoder()
    if is_rebuilt := chosen.fits(file):
        tokenizer = Tokenizer(file.model)
        tokenizer.normalizer, tokenizer.post_processor = file.normalizer, file.post_processor
        chosen.rebuild(tokenizer, config.options, names.get("unk_token"))
    elif (
        config.options.fix_mistral_regex
        and config.family == "mistral"
        and file.get_vocab_size(with_added_tokens=False) > _LEAST_TEKKEN_TOKENS
    ):
        tokenizer.pre_tokenizer = SPLITTINGS["tekken"].pre_tokenizer()

    _add(tokenizer, _lacking(tokenizer, [added[i] for i in sorted(added)], config), vocab_size)
    if is_rebuilt and chosen.resets_special_tokens:
        special = (*config.named_tokens.values(), *config.extra_tokens)
        _add(tokenizer, [AddedToken(token.content, special=True) for token in special], vocab_size)
    if is_rebuilt and chosen.frame:
        first, last, frame = chosen.frame
        tokenizer.post_processor = frame(*(_find(tokenizer, config, x) for x in (first, last)))
    tokenizer.encode_special_tokens = config.options.split_special_tokens
    return tokenizer


def _lacking(
    tokenizer: Tokenizer, listed: list[AddedToken], config: TokenizerConfig
) -> list[AddedToken]:
    """The listed tokens that it lacks or has with other options, and then the special ones."""
    present = tokenizer.get_added_tokens_decoder().values()
    unchanged = set(map(repr, present))
    tokens = [token for token in listed if repr(token) not in unchanged]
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
