"""How byte-level vocabularies cut text into words. A file gives only the name of its way."""

from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers


class Splitting(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges would make of it."""
    adds_bos: bool = False
    """Where the file does not say."""
    nfc: bool = False

    def pre_tokenizer(self, adds_space: bool = False) -> pre_tokenizers.PreTokenizer:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, to_bytes])


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|" + _LEAD + r"\p{L}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_TEKKEN = _CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    r"\p{N}",
)

_NAMES = {
    ("gpt-2",): Splitting((_GPT2,)),
    ("smollm", "starcoder", "refact"): Splitting((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3"): Splitting((_LLAMA3,), whole_words=True, adds_bos=True),
    ("smaug-bpe", "dbrx"): Splitting((_LLAMA3,), whole_words=True),  # SmolLM3 is the first
    ("qwen2", "deepseek-r1-qwen"): Splitting((_QWEN2,), nfc=True),
    ("tekken", "pixtral"): Splitting((_TEKKEN,), whole_words=True, adds_bos=True),
    ("deepseek-coder",): Splitting(_DEEPSEEK_CODER),
}
SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names}
"""By `tokenizer.ggml.pre`."""
