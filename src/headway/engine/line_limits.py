"""Ends a suggestion of code at a line: where it leaves its block, or once it has taken too long."""

from typing import NamedTuple


class LineLimits(NamedTuple):
    min_indent: int = 0
    """The spaces and tabs with which every line but the first must begin, even a blank one."""
    seconds: float | None = None
    """After this long from its first token, a reply ends with its next line break."""


class LineLimiter:
    """Follows one reply's text."""

    def __init__(self, limits: LineLimits) -> None:
        self.is_reached = False
        self._limits = limits
        self._first_token_at: float | None = None
        self._missing_indent = 0  # of the current line

    def cut(self, text: str, now: float | None) -> str:
        """The part of a token's text within the limits. `now` is None for a replayed token."""
        is_late = False
        if now is not None and self._limits.seconds is not None:
            if self._first_token_at is None:
                self._first_token_at = now
            is_late = now - self._first_token_at > self._limits.seconds
        for at, character in enumerate(text):
            if self._missing_indent:
                if character not in " \t":
                    self.is_reached = True
                    return text[:at]
                self._missing_indent -= 1
            elif character == "\n":
                if is_late:
                    self.is_reached = True
                    return text[: at + 1]
                self._missing_indent = self._limits.min_indent
        return text
