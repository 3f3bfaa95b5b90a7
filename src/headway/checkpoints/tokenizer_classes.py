"""The kinds of tokenizer: GGUF's pre-tokenizers, and transformers' tokenizer classes.

A tokenizer class keeps only the vocabulary of tokenizer.json. It cuts text in its own way, with the
options in tokenizer_config.json, and has defaults for the special tokens that no file names.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from headway.checkpoints.token_bytes import SPACE_MARK, sentencepiece_decoder
from headway.models.family import Family
from headway.models.parsing import ConfigModel


class PreTokenizerSpec(NamedTuple):
    """How a byte-level vocabulary cuts text into words. A GGUF file gives only its name."""

    patterns: tuple[str, ...]
    """Applied in order, each to the pieces that the previous one made."""
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges would make of it."""
    adds_bos: bool = False
    """The default, for a file that does not say."""
    nfc: bool = False

    def pre_tokenizer(self, adds_space: bool = False) -> pre_tokenizers.PreTokenizer:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, to_bytes])


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _CONTRACTION + "|" + _LEAD + r"\p{L}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN3_5 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
"""Keeps combining marks with their letters."""
_O200K = f"(?:{_CASED_WORDS}){_CONTRACTION}?" + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
_TEKKEN = _CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    r"\p{N}",
)

_BY_ALIASES = {
    ("gpt-2",): PreTokenizerSpec((_GPT2,)),
    ("smollm", "starcoder", "refact"): PreTokenizerSpec((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "lfm2"): PreTokenizerSpec(
        (_LLAMA3,), whole_words=True, adds_bos=True
    ),
    # SmolLM3 uses smaug-bpe, and Granite 4 dbrx.
    ("smaug-bpe", "dbrx", "glm4"): PreTokenizerSpec((_LLAMA3,), whole_words=True),
    ("gpt-4o",): PreTokenizerSpec((_O200K,), whole_words=True),
    ("qwen35",): PreTokenizerSpec((_QWEN3_5,), nfc=True),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizerSpec((_QWEN2,), nfc=True),
    ("tekken", "pixtral"): PreTokenizerSpec((_TEKKEN,), whole_words=True, adds_bos=True),
    ("deepseek-coder",): PreTokenizerSpec(_DEEPSEEK_CODER),
}
PRE_TOKENIZERS = {name: spec for names, spec in _BY_ALIASES.items() for name in names}
"""By `tokenizer.ggml.pre`."""


class TokenizerOptions(ConfigModel):
    """The fields of tokenizer_config.json that a tokenizer class reads."""

    do_lower_case: bool = True
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    fix_mistral_regex: bool | None = None
    split_special_tokens: bool = False
    model_input_names: list[str] | None = None


@dataclass(frozen=True)
class TokenizerClass:
    """What one of transformers' classes does to tokenizer.json. The defaults change nothing."""

    fits: Callable[[Tokenizer], bool] = lambda _: False
    """Whether the class suits a vocabulary. Some checkpoints name a class that would garble their
    own, as DeepSeek's name LlamaTokenizer. tokenizer.json is then used as it is."""
    rebuild: Callable[[Tokenizer, TokenizerOptions, str | None], None] = lambda *_: None
    """Sets the normalizer, pre-tokenizer and decoder. The last argument is the unknown token."""
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    post_processor: tuple[str, str, Callable[..., processors.PostProcessor]] | None = None
    """Replaces the file's: the names of a sequence's first and last tokens, and the class."""
    has_segments: bool = False
    resets_special_tokens: bool = False
    """Whether special tokens lose their options, such as `lstrip`."""


def _is_sentencepiece(file: Tokenizer) -> bool:
    return isinstance(file.model, models.BPE) and file.model.token_to_id(SPACE_MARK) is not None


def _is_byte_level(file: Tokenizer) -> bool:
    has_space = isinstance(file.model, models.BPE) and file.model.token_to_id("Ġ") is not None
    return has_space and not _is_sentencepiece(file)


def _set_bpe(model: Any, *, byte_fallback: bool, unknown: str | None = None) -> None:
    model.byte_fallback = model.fuse_unk = byte_fallback
    model.unk_token = unknown
    model.dropout = None
    model.ignore_merges = False


def _gpt2(tokenizer: Tokenizer, options: TokenizerOptions, unknown: str | None) -> None:
    _set_bpe(tokenizer.model, byte_fallback=False)
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(bool(options.add_prefix_space))
    tokenizer.decoder = decoders.ByteLevel()


def _gpt_neox(tokenizer: Tokenizer, options: TokenizerOptions, unknown: str | None) -> None:
    _gpt2(tokenizer, options, unknown)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.post_processor = None


def _qwen(pre: str, tokenizer: Tokenizer, options: TokenizerOptions, unknown: str | None) -> None:
    _gpt2(tokenizer, options, unknown)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = PRE_TOKENIZERS[pre].pre_tokenizer(bool(options.add_prefix_space))


def _llama(tokenizer: Tokenizer, options: TokenizerOptions, unknown: str | None) -> None:
    _set_bpe(tokenizer.model, byte_fallback=True)
    adds_space = options.add_prefix_space is not False
    scheme = "never" if not adds_space else "always" if options.legacy else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = sentencepiece_decoder(strips_leading_space=adds_space)


def _code_llama(tokenizer: Tokenizer, options: TokenizerOptions, unknown: str | None) -> None:
    _llama(tokenizer, TokenizerOptions(add_prefix_space=options.add_prefix_space), unknown)


def _gemma(tokenizer: Tokenizer, options: TokenizerOptions, unknown: str | None) -> None:
    _set_bpe(tokenizer.model, byte_fallback=True, unknown=unknown)
    tokenizer.normalizer = normalizers.Replace(" ", SPACE_MARK)
    tokenizer.pre_tokenizer = None
    tokenizer.decoder = sentencepiece_decoder(strips_leading_space=False)


def _bert(tokenizer: Tokenizer, options: TokenizerOptions, unknown: str | None) -> None:
    tokenizer.model.max_input_chars_per_word = 100
    if unknown and tokenizer.model.token_to_id(unknown) is not None:
        tokenizer.model.unk_token = unknown
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=options.tokenize_chinese_chars,
        strip_accents=options.strip_accents,
        lowercase=options.do_lower_case,
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()


def _xlm_roberta(tokenizer: Tokenizer, options: TokenizerOptions, unknown: str | None) -> None:
    own: Any = tokenizer.normalizer
    steps: Any = own if isinstance(own, normalizers.Sequence) else [own]
    tokenizer.normalizer = next((x for x in steps if isinstance(x, normalizers.Precompiled)), None)
    scheme = "never" if options.add_prefix_space is False else "always"
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )


def _names(**tokens: str) -> dict[str, str]:
    return {f"{name}_token": token for name, token in tokens.items()}


_END = "<|endoftext|>"
_QWEN_NAMES = _names(eos=_END, unk=_END, pad=_END)
_LLAMA_NAMES = _names(bos="<s>", eos="</s>", unk="<unk>")
_ROBERTA_NAMES = _LLAMA_NAMES | _names(sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")

_CLASSES = {
    "BertTokenizer": TokenizerClass(
        lambda file: isinstance(file.model, models.WordPiece),
        _bert,
        _names(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]"),
        ("cls_token", "sep_token", processors.BertProcessing),
        has_segments=True,
    ),
    "CodeLlamaTokenizer": TokenizerClass(
        _is_sentencepiece,
        _code_llama,
        _LLAMA_NAMES | _names(prefix="▁<PRE>", middle="▁<MID>", suffix="▁<SUF>", eot="▁<EOT>"),
    ),
    "GemmaTokenizer": TokenizerClass(
        _is_sentencepiece,
        _gemma,
        _names(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>"),
    ),
    "GPT2Tokenizer": TokenizerClass(_is_byte_level, _gpt2, _names(bos=_END, eos=_END, unk=_END)),
    "GPTNeoXTokenizer": TokenizerClass(
        _is_byte_level, _gpt_neox, _names(bos=_END, eos=_END, unk=_END, pad="<|padding|>")
    ),
    "LlamaTokenizer": TokenizerClass(_is_sentencepiece, _llama, _LLAMA_NAMES),
    "Qwen2Tokenizer": TokenizerClass(
        _is_byte_level, partial(_qwen, "qwen2"), _QWEN_NAMES, resets_special_tokens=True
    ),
    "Qwen3_5Tokenizer": TokenizerClass(_is_byte_level, partial(_qwen, "qwen35"), _QWEN_NAMES),
    "RobertaTokenizer": TokenizerClass(
        _is_byte_level,
        _gpt2,
        _ROBERTA_NAMES,
        ("cls_token", "sep_token", processors.RobertaProcessing),
    ),
    "XLMRobertaTokenizer": TokenizerClass(
        lambda file: isinstance(file.model, models.Unigram),
        _xlm_roberta,
        _ROBERTA_NAMES,
        ("bos_token", "eos_token", processors.RobertaProcessing),
    ),
}


def choose_class(family: Family | None, stated: str | None, *, has_code: bool) -> TokenizerClass:
    """As `AutoTokenizer` chooses. `has_code` is whether the checkpoint brings a class with it."""
    if family and (not stated or (family.ignores_stated_tokenizer and not has_code)):
        stated = family.tokenizer_class
    return _CLASSES.get((stated or "").removesuffix("Fast"), TokenizerClass())
