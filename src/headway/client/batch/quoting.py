"""Gathers the signs of whether a table's quotes enclose its cells, or are part of their text."""

import re
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

OFTEN_UNQUOTED = "\t|"
"""Programs join cells with these and quote nothing."""
_PLAIN_TEXT = re.compile(r"[^\s,;]([^,;]*[^\s,;])?")
_ID = re.compile(r"\S*\d\S*")
_ID_LENGTH = 64


class Row(NamedTuple):
    number: int
    cells: list[str]
    lines: list[str]
    """Those that it was read from."""


class QuoteSigns:
    """It is shown the rows as a CSV reader reads them."""

    def __init__(self, header_line: str, delimiter: str, widths: range) -> None:
        """A line with a number of cells in `widths` could be a whole row."""
        self._delimiter = delimiter
        self._widths = widths
        self._is_spaced = f"{delimiter} " in header_line
        self.has_written_quotes = header_line.startswith('"')
        """The header is quoted, or a quoted cell holds a delimiter, a line break or a quote."""
        self._has_bare_quote = False  # inside an unquoted cell, where no CSV writer leaves one
        self._has_needless_quotes = False  # around text that needs none
        self._has_unquoted_words = False  # so no writer has quoted all text
        self._first_doubtful: Row | None = None

    @property
    def suggest_text(self) -> bool:
        is_inconsistent = self._has_needless_quotes and self._has_unquoted_words
        return (self._has_bare_quote or is_inconsistent) and not self.has_written_quotes

    @property
    def doubtful(self) -> Row | None:
        """A row whose quotes enclose what could be other cells or rows, if nothing settles it."""
        is_settled = self.has_written_quotes and not self._has_bare_quote
        return None if is_settled else self._first_doubtful

    def note(self, row: Row) -> None:
        if '"' not in row.lines[0]:
            self._has_unquoted_words |= " " in row.lines[0]
            return
        plain = [line.removesuffix("\n").split(self._delimiter) for line in row.lines]
        if len(plain) == 1 and len(plain[0]) == len(row.cells):
            for written, cell in zip(plain[0], row.cells, strict=True):
                self._note_cell(written, cell)
            return
        whole = [cells for cells in plain if len(cells) in self._widths]
        if self._delimiter not in OFTEN_UNQUOTED:
            whole = list(filter(self._is_unlike_prose, whole))
        elif len(whole) < len(plain):  # so a line that starts with a tab is indented text
            whole = [cells for cells in whole if cells[0]]
        if len(whole) > 1 or (whole and len(row.cells) < self._widths.start):
            self._first_doubtful = self._first_doubtful or row
        else:
            self.has_written_quotes = True

    def _is_unlike_prose(self, cells: list[str]) -> bool:
        """Prose has commas too. A row starts with an id, and is spaced as the header is."""
        if len(cells) < 2 or not _ID.fullmatch(cells[0]):
            return False
        return self._is_spaced or not cells[1].startswith(" ")

    def _note_cell(self, written: str, cell: str) -> None:
        if '"' in cell and written.strip() == cell.strip():
            self._has_bare_quote = True
        elif '"' in cell:
            self.has_written_quotes = True
        elif written.startswith('"') and _PLAIN_TEXT.fullmatch(cell):
            self._has_needless_quotes = True


def is_quoted_by_ids(rows: Iterable[Row], delimiter: str) -> bool | None:
    """What the first column says of the lines inside quotes: are they text, or rows of their own?

    They are rows if their ids fit in among the others, and text if the ids count on without them.
    """
    of_rows, of_lines, enclosed = list[str](), list[str](), set[str]()
    for row in rows:
        ids = [line.partition(delimiter)[0][:_ID_LENGTH] for line in row.lines if line.strip()]
        of_rows.append(ids[0])
        of_lines += ids
        enclosed.update(ids[1:])
    if not enclosed or len(of_lines) < 3:
        return None
    if _are_consecutive(of_lines) or (_are_rising(of_lines) and of_lines[-1] == of_rows[-1]):
        return False
    if _are_consecutive(of_rows) and enclosed.isdisjoint([*of_rows, str(int(of_rows[-1]) + 1)]):
        return True
    return None


def _are_consecutive(ids: list[str]) -> bool:
    return all(map(str.isdecimal, ids)) and {int(b) - int(a) for a, b in pairwise(ids)} == {1}


def _are_rising(ids: list[str]) -> bool:
    are_words = all(re.fullmatch(r'[^\s"]+', id) for id in ids)
    return are_words and all((len(a), a) < (len(b), b) for a, b in pairwise(ids))
