"""Fill in the middle (FIM): prompts that ask a model for the code between a prefix and a suffix."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from headway.checkpoints import Tokenizer
from headway.checkpoints.control_tokens import is_markup

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    (f"<{_BAR}fim▁begin{_BAR}>", f"<{_BAR}fim▁hole{_BAR}>", f"<{_BAR}fim▁end{_BAR}>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),  # Codestral
)
_SUFFIX_FIRST = "[PREFIX]"
"""Codestral reads the suffix first, and then goes on from the prefix with no token between."""
_OPTIONAL_SPELLINGS = {
    "repository": ("<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>", "<fim-repo>"),
    "separator": ("<|file_sep|>", "<file_sep>", "<|file_separator|>"),
    "padding": ("<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    "end": ("▁<EOT>", "<EOT>"),
}
_REQUIRED = ("prefix", "suffix", "middle")

_SNIPPET_SEPARATOR = "\n\n--- snippet ---\n\n"
"""This and the two names below are llama.cpp's, so that both servers ask a model the same thing."""
_REPOSITORY_NAME, _EDITED_FILE_NAME = "myproject", "filename"
_UNMERGED = "\U0010fffd"
"""A private character, which no token joins to the text after it."""
_MOST_CHARACTERS_PER_TOKEN = 16
"""Text that could fit only with longer tokens than this is dropped before it is tokenised."""


class Snippet(NamedTuple):
    """Text from elsewhere in the repository."""

    filename: str
    text: str


class FittedPrompt(NamedTuple):
    tokens: list[int]
    is_trimmed: bool


def find_fim_tokens(tokenizer: Tokenizer, stated: Mapping[str, int]) -> dict[str, int]:
    """By role: those that the checkpoint states, and the rest by their spelling. Empty if the
    model cannot fill in the middle."""
    candidates = [dict(zip(_REQUIRED, each, strict=True)) for each in _SPELLINGS]
    candidates += [{role: name} for role, names in _OPTIONAL_SPELLINGS.items() for name in names]
    found = dict(stated)
    for spellings in candidates:
        ids = {role: tokenizer.token_id(name) for role, name in spellings.items()}
        known = {role: i for role, i in ids.items() if i is not None and i < tokenizer.num_tokens}
        if len(known) == len(ids):
            found = known | found
    return found if found.keys() >= set(_REQUIRED) else {}


class FimEncoder:
    """Writes one model's FIM prompts. Code stays text, even if it spells a control token."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        ids: Mapping[str, int],
        *,
        bos: list[int],
        end_ids: Collection[int],
        template: str,
    ) -> None:
        """`ids` come from `find_fim_tokens`. `template` is the chat template's source."""
        self.stop_token_ids = tuple(ids.values())
        """A model writes one of its FIM tokens when it goes on to another file."""
        self._ids = ids
        self._bos = bos
        self._is_suffix_first = tokenizer.token_id(_SUFFIX_FIRST) == ids["prefix"]
        self._adds_space = tokenizer.strips_leading_space
        controls = {*ids.values(), *end_ids}
        self._control = tokenizer.control_tokens(
            lambda token, text: token in controls or is_markup(text, template)
        )

    def encode_prefix(self, text: str) -> list[int]:
        return self._control.encode(text, trusted="")

    def encode_suffix(self, text: str) -> list[int]:
        """Unlike a prefix, it lacks the space that SentencePiece puts before a text."""
        if not self._adds_space:
            return self.encode_prefix(text)
        return self.encode_prefix(_UNMERGED + text)[len(self.encode_prefix(_UNMERGED)) :]

    def prompt(self, prefix: Sequence[int], suffix: Sequence[int], *, has_bos: bool) -> list[int]:
        return (self._bos if has_bos else []) + self._around_middle(prefix, suffix)

    def fitted_prompt(
        self, prefix: str, suffix: str, snippets: Sequence[Snippet], limit: int
    ) -> FittedPrompt:
        """A prompt for a file of a repository, of at most `limit` tokens if its markup fits.

        If all does not fit, snippets get up to half of the room, and the suffix a quarter of the
        rest. These shares are fixed and the prefix loses its start in large steps, so that the
        prompt's beginning stays the same, and stays cached, while the user types.
        """
        start, header = list(self._bos), []
        if "repository" in self._ids:
            start += self._named("repository", _REPOSITORY_NAME)
        if "separator" in self._ids:
            header = self._named("separator", _EDITED_FILE_NAME)
        room = max(limit - len(start + header + self._around_middle([], [])), 1)

        longest = _MOST_CHARACTERS_PER_TOKEN * room
        before = self.encode_prefix(prefix[_surplus(len(prefix), longest) :])
        after = self.encode_suffix(suffix[:longest])
        extra, has_all = self._snippets(snippets, room)
        fits = has_all and len(extra) + len(before) + len(after) <= room
        if not fits:
            extra, _ = self._snippets(snippets, room // 2)
            room -= len(extra)
            after = after[: max(room // 4, room - len(before))]
            before = before[_surplus(len(before), room - len(after)) :]
        tokens = start + extra + header + self._around_middle(before, after)
        return FittedPrompt(tokens, not fits or max(len(prefix), len(suffix)) > longest)

    def _around_middle(self, prefix: Sequence[int], suffix: Sequence[int]) -> list[int]:
        before, after = [self._ids["prefix"], *prefix], [self._ids["suffix"], *suffix]
        return after + before if self._is_suffix_first else [*before, *after, self._ids["middle"]]

    def _named(self, role: str, name: str) -> list[int]:
        return [self._ids[role], *self.encode_suffix(f"{name}\n")]

    def _snippets(self, snippets: Sequence[Snippet], room: int) -> tuple[list[int], bool]:
        """The last snippets that fit whole, since editors put the newest last, and whether that is
        all of them."""
        kept: list[list[int]] = []
        for filename, text in reversed(snippets):
            if len(filename) + len(text) > _MOST_CHARACTERS_PER_TOKEN * room:
                continue
            if "separator" in self._ids:
                tokens = self._named("separator", filename) + self.encode_suffix(text)
            else:
                tokens = self.encode_suffix(_SNIPPET_SEPARATOR) + self.encode_suffix(text)
            if len(tokens) <= room:
                kept.append(tokens)
                room -= len(tokens)
        return [token for each in reversed(kept) for token in each], len(kept) == len(snippets)


def _surplus(length: int, room: int) -> int:
    """How much to drop so that the rest fits: a multiple of a quarter of the room."""
    step = max(room // 4, 1)
    return -(-max(length - room, 0) // step) * step
