"""A tokenizer, built from the tokens, and the merges or scores, in a file's metadata."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

from gguf import TokenType
from pydantic import Field, NonNegativeInt
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from headway.checkpoints.control_tokens import PIPE_DELIMITED
from headway.checkpoints.token_bytes import SPACE_MARK, sentencepiece_decoder
from headway.checkpoints.tokenizer_classes import PRE_TOKENIZERS
from headway.models.gguf import METADATA, inconsistent, section
from headway.models.parsing import ConfigModel, parse, refuse_options, unsupported

_ADDED = {TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED}
_ENDS = {
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|call|>",
    "<|calls|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|file_sep|>",
    "<|fim_pad|>",
    "<|flush|>",
    "<|im_end|>",
    "<|repo_name|>",
    "<|return|>",
    "<|tool_response>",
    "<\uff5cend▁of▁sentence\uff5c>",
}
"""llama.cpp's converter records only one of a model's end tokens, so the rest are found by name.

Many files give these tokens the wrong type, so they count as control tokens whatever their type.
"""
_ENDS_OR_TEXT = {
    "</s>",
    "<EOT>",
    "▁<EOT>",
    "[EOS]",
    "[EOT]",
    "<fim-pad>",
    "<fim_pad>",
    "<fim-repo>",
    "<reponame>",
}
"""These end a reply only as control tokens: to Qwen and Gemma, </s> is a tag of HTML."""
_OTHER_CONTROLS = {"<start_of_turn>", "<|fim_middle|>", "<|fim_prefix|>", "<|fim_suffix|>"}
_END_KEYS = [f"{name}_token_id" for name in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")]
_FIM_KEYS = {
    "prefix": "fim_pre_token_id",
    "suffix": "fim_suf_token_id",
    "middle": "fim_mid_token_id",
    "padding": "fim_pad_token_id",
    "repository": "fim_rep_token_id",
    "separator": "fim_sep_token_id",
}
_BRACKETED = re.compile(r"▁?(<.+>|\[.+\])")

_NEUTRAL_VALUES = {
    "remove_extra_whitespaces": False,
    "precompiled_charsmap": [],
    "normalizer.lowercase": False,
    "normalizer.strip_accents": False,
}
_ADVICE = "choose the model's safetensors checkpoint"


class Vocabulary(ConfigModel):
    """The keys that start with `tokenizer.ggml`, and the text of the chat templates."""

    model: str
    pre: str | None = None
    tokens: list[str] = Field(min_length=1)
    token_type: list[int]
    scores: list[float] = Field(default_factory=list)
    merges: list[str] = Field(default_factory=list)
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool | None = None
    nfc: bool | None = Field(None, alias="normalizer.nfc")
    prepend_scheme: Literal["always", "first", "never"] = Field(
        "always", alias="metaspace.prepend_scheme"
    )
    bos_token_id: NonNegativeInt | None = None
    eos_token_id: NonNegativeInt | None = None
    eot_token_id: NonNegativeInt | None = None
    eom_token_id: NonNegativeInt | None = None
    fim_pre_token_id: NonNegativeInt | None = None
    fim_suf_token_id: NonNegativeInt | None = None
    fim_mid_token_id: NonNegativeInt | None = None
    fim_pad_token_id: NonNegativeInt | None = None
    fim_rep_token_id: NonNegativeInt | None = None
    fim_sep_token_id: NonNegativeInt | None = None
    unknown_token_id: NonNegativeInt | None = None
    padding_token_id: NonNegativeInt | None = None
    suppress_tokens: list[NonNegativeInt] = Field(default_factory=list)
    chat_template: str = ""

    def special_tokens(self) -> dict[str, str]:
        """By the names that templates use."""
        ids = {
            "bos_token": self.bos_token_id,
            "eos_token": self.eos_token_id,
            "unk_token": self.unknown_token_id,
            "pad_token": self.padding_token_id,
        }
        size = len(self.tokens)
        return {name: self.tokens[i] for name, i in ids.items() if i is not None and i < size}

    def end_ids(self) -> frozenset[int]:
        names = _ENDS | _ENDS_OR_TEXT
        named = {self.tokens[i]: i for i, is_control in self._added.items() if is_control}
        if named.keys() & {"<|return|>", "<|flush|>"}:  # then <|end|> ends only a part of a reply
            names.remove("<|end|>")
        return frozenset([*(named[name] for name in names & named.keys()), *self._stated_ends()])

    def fim_ids(self) -> dict[str, int]:
        return {role: i for role, key in _FIM_KEYS.items() if (i := getattr(self, key)) is not None}

    def tokenizer(self) -> Tokenizer:
        # The rows that pad the embedding have made-up tokens, which must never be sampled.
        added, unused = self._added, TokenType.UNUSED
        used = [i for i, kind in enumerate(self.token_type) if kind != unused or i in added]
        ids = {self.tokens[i]: i for i in used}
        if len(ids) < len(used):
            twice = next(self.tokens[i] for i in used if ids[self.tokens[i]] != i)
            raise inconsistent(f"the vocabulary has {twice!r:.60} twice")
        ids.pop("", None)
        if not ids:
            raise inconsistent("the vocabulary has no token in use")

        tokenizer = self._byte_level(ids) if self.model == "gpt2" else self._sentencepiece(ids)
        tokenizer.add_tokens(
            [AddedToken(self.tokens[i], special=added[i], normalized=False) for i in added]
        )
        return tokenizer

    def _stated_ends(self) -> list[int]:
        return [i for name in _END_KEYS if (i := getattr(self, name)) is not None]

    @cached_property
    def _added(self) -> dict[int, bool]:
        """The tokens that are matched whole, and whether each is a control token."""
        tokens, template = self.tokens, self.chat_template
        added = {
            i: kind != TokenType.USER_DEFINED
            for i, kind in enumerate(self.token_type)
            if kind in _ADDED
        }
        # A file may name an ordinary token, such as a line break, as an end. It stays text.
        stated = (tokens[i] for i in (self.bos_token_id, *self._stated_ends()) if i is not None)
        controls = {*_ENDS, *_OTHER_CONTROLS, *filter(_BRACKETED.fullmatch, stated)}
        controls |= {name for name in _ENDS_OR_TEXT if name in template}
        # A template's markers must be single tokens. User-defined ones stay visible in replies.
        controls |= set(PIPE_DELIMITED.findall(template)) - {tokens[i] for i in added}
        added |= {i: True for i, token in enumerate(tokens) if token in controls}
        return added | {i: True for i in self._stated_ends() if i in added}

    def _byte_level(self, ids: dict[str, int]) -> Tokenizer:
        if self.pre in (None, "default"):
            raise unsupported(
                "a BPE vocabulary that does not name its pre-tokenizer (tokenizer.ggml.pre)",
                "choose a file from a newer converter",
            )
        if not (spec := PRE_TOKENIZERS.get(self.pre or "")):
            raise unsupported(f"the pre-tokenizer {self.pre!r:.60}", _ADVICE)
        if self.add_space_prefix:
            raise unsupported("add_space_prefix in a BPE vocabulary", _ADVICE)
        tokenizer = Tokenizer(
            models.BPE(ids, self._stated_merges(ids), ignore_merges=spec.whole_words)
        )
        if spec.nfc if self.nfc is None else self.nfc:
            tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = spec.pre_tokenizer()
        tokenizer.post_processor = self._post_processor(adds_bos=spec.adds_bos)
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self, ids: dict[str, int]) -> Tokenizer:
        is_gemma4 = self.model == "gemma4"  # which lists its merges, and puts no space first
        merges = self._stated_merges(ids) if is_gemma4 else self._merges_by_score()
        unknowns = (i for i in self._added if self.token_type[i] == TokenType.UNKNOWN)
        unknown = next((self.tokens[i] for i in unknowns), None)
        tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))

        scheme = "never" if is_gemma4 or self.add_space_prefix is False else self.prepend_scheme
        steps: list[normalizers.Normalizer] = [normalizers.NFC()] if self.nfc else []
        if scheme == "always":  # unlike Metaspace, also before a space
            steps.append(normalizers.Prepend(SPACE_MARK))
        elif scheme == "first":
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE_MARK)])
        tokenizer.post_processor = self._post_processor(adds_bos=True)
        tokenizer.decoder = sentencepiece_decoder(strips_leading_space=scheme != "never")
        return tokenizer

    def _stated_merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        if not self.merges:
            raise inconsistent("the BPE vocabulary has no merges")
        merges = []
        for merge in self.merges:
            left, _, right = merge.partition(" ")
            if not (left in ids and right in ids and left + right in ids):
                raise inconsistent(f"the merge {merge!r:.60} is not of the vocabulary's tokens")
            merges.append((self.tokens[ids[left]], self.tokens[ids[right]]))  # and not new strings
        return merges

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins whichever two neighbours make the piece with the best score."""
        if len(self.scores) != len(self.tokens):
            raise inconsistent(f"there are {len(self.scores)} scores for {len(self.tokens)} tokens")
        added, wanted = self._added, TokenType.NORMAL
        normal = [i for i, kind in enumerate(self.token_type) if kind == wanted and i not in added]
        normal.sort(key=self.scores.__getitem__, reverse=True)
        pieces = {self.tokens[i]: self.tokens[i] for i in normal}  # so that merges share strings
        return [
            (left, right)
            for piece in pieces
            for cut in range(len(piece) - 1, 0, -1)
            if (left := pieces.get(piece[:cut])) and (right := pieces.get(piece[cut:]))
        ]

    def _post_processor(self, *, adds_bos: bool) -> processors.PostProcessor:
        if self.add_bos_token is not None:
            adds_bos = self.add_bos_token
        ends = {"bos": self.bos_token_id} if adds_bos else {}
        ends |= {"eos": self.eos_token_id} if self.add_eos_token else {}
        for name, token in ends.items():
            if token is None:
                raise inconsistent(f"a prompt is to have a {name} token, and none is named")
        return processors.TemplateProcessing(
            single=[part for part in ("bos", "$A", "eos") if part in ("$A", *ends)],
            special_tokens=list(ends.items()),
        )


def read_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary:
    fields = section(metadata, "tokenizer.ggml.")
    if (model := fields.get("model")) not in ("gpt2", "llama", "gemma4"):
        raise unsupported(f"tokenizer.ggml.model={model!r:.60}", _ADVICE)
    refuse_options(fields, _NEUTRAL_VALUES)
    if model == "gemma4":  # early files say otherwise, but the model is lost without the token
        fields["add_bos_token"] = True
    texts = (metadata.get(f"tokenizer.chat_template{name}", "") for name in ("", ".tool_use"))
    template = {"chat_template": "".join(map(str, texts))}
    vocabulary = parse(Vocabulary, {**fields, **template}, METADATA)
    size = len(vocabulary.tokens)
    if len(vocabulary.token_type) != size:
        raise inconsistent(f"there are {len(vocabulary.token_type)} types for {size} tokens")
    for name in ("bos_token_id", *_END_KEYS, *_FIM_KEYS.values()):
        if (token := getattr(vocabulary, name) or 0) >= size:
            raise inconsistent(f"{name} is {token}, with {size} tokens")
    return vocabulary
