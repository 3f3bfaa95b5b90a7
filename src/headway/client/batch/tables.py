"""Reads records from CSV or TSV, and detects the file's header, delimiter and quoting."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

from headway.client.batch.records import MAX_RECORD, bad_record, missing_field
from headway.jobs.input import BadLine, NumberedLines
from headway.validation.values import Json

HEADER_WITHIN = 20
"""The header must be among this many first lines."""
OFTEN_UNQUOTED = "\t|"
"""Delimiters with which programs often join cells without quoting any."""
_UNQUOTED = "if quotes are only text in this file, give --quoting none"
_PLAIN_TEXT = re.compile(r"[^\s,;]([^,;]*[^\s,;])?")
_ID = re.compile(r"\S*\d\S*")
_ID_LENGTH = 64


@dataclass(frozen=True)
class HeaderRow:
    start: int
    """How many lines come before the header."""
    delimiter: str
    cells: list[str]


class TableRow(NamedTuple):
    number: int
    cells: list[str]
    lines: list[str]
    """The lines of the file that make up this row."""


class TableRecords:
    def __init__(
        self,
        read: Callable[[], NumberedLines],
        fields: Sequence[str],
        delimiters: str,
        is_quoted: bool | None,
    ) -> None:
        """`read` gives the lines anew at each call. If `is_quoted` is None, the rows must tell."""
        csv.field_size_limit(MAX_RECORD)
        self._read = read
        self._fields = fields
        top = list(islice(read(), HEADER_WITHIN))
        self._header = _find_header(top, fields, delimiters)
        self._delimiter = self._header.delimiter
        self._number, text = top[self._header.start]
        self.notice = None
        if self._header.start:
            self.notice = f"The header is on line {self._number}; the lines above it are left out."
        self._is_spaced = self._has_spaced_header = f"{self._delimiter} " in text
        self._names = _column_names(self._number, self._header.cells, fields)
        self._width = _width(self._header.cells)
        self._is_quoted = self._detect_quoting(text) if is_quoted is None else is_quoted

    def records(self) -> Iterator[tuple[int, Json]]:
        """Yields each line number with a record that has all of the fields. Raises `BadLine`."""
        for row in self._rows(is_quoted=self._is_quoted):
            record = {}
            for index, (name, cell) in enumerate(zip(self._names, row.cells, strict=False), 1):
                if name or (cell and index > 1):  # a first column without a name is pandas' index
                    record[name or f"(column {index})"] = cell
            yield row.number, record

    def _detect_quoting(self, header_line: str) -> bool:
        """Quotes enclose cells unless the file shows otherwise. Raises if it could be either."""
        widths = range(self._width, len(self._names) + 1)
        evidence = QuoteEvidence(header_line, self._delimiter, widths)
        may_be_plain = self._delimiter in OFTEN_UNQUOTED
        try:
            for row in self._rows(is_quoted=True):
                evidence.add(row)
        except BadLine as fault:
            if may_be_plain and not evidence.has_written_quotes and self._is_whole_unquoted():
                return False
            if not may_be_plain and not self._is_spaced:
                self._is_spaced = True  # as in `1, "Tides, and the moon"`, typed by hand
                with suppress(BadLine):
                    return self._detect_quoting(header_line)
            raise fault from None
        if may_be_plain and evidence.suggests_text and self._is_whole_unquoted():
            return False
        if doubtful := evidence.doubtful:
            is_quoted = _is_quoted_by_ids(self._rows(is_quoted=True), self._delimiter)
            if is_quoted:
                return True
            if is_quoted is False and not evidence.has_written_quotes and self._is_whole_unquoted():
                return False
            last = doubtful.number + len(doubtful.lines) - 1
            raise bad_record(
                doubtful.number,
                f"a quote opens here and closes on line {last}, around what may be other cells or "
                f"rows; {_UNQUOTED}, and else --quoting csv",
            )
        return True

    def _is_whole_unquoted(self) -> bool:
        try:
            return all(len(row.cells) >= self._width for row in self._rows(is_quoted=False))
        except BadLine:
            return False

    def _rows(self, *, is_quoted: bool) -> Iterator[TableRow]:
        """The rows that are records: neither blank nor a header. Raises `BadLine`."""
        header = [_column_key(cell) for cell in self._header.cells[: self._width]]
        needed = max(map(self._names.index, self._fields)) + 1
        for row in islice(self._split(is_quoted), 1, None):
            cells = row.cells
            if not any(map(str.strip, cells)):
                continue
            if len(header) > 1 and _column_key(cells[0]) in header:  # where files have been joined
                if (names := [_column_key(cell) for cell in cells[: _width(cells)]]) == header:
                    continue
                if sorted(names) == sorted(header):
                    cause = "the header is here again, with its columns in another order"
                    raise bad_record(row.number, f"{cause}; run each part as a file of its own")
            if len(cells) < needed or (len(cells) > self._width and self._overflows(row)):
                raise bad_record(
                    row.number,
                    f"the row has {len(cells)} cells, and the header {self._width}; text with "
                    f"{self._delimiter!r} or a line break in it must be in double quotes",
                )
            yield row

    def _overflows(self, row: TableRow) -> bool:
        """Empty cells at the end are padding, unless an unquoted comma has pushed them there."""
        if _width(row.cells) > len(self._names):
            return True
        line = row.lines[0]
        if self._delimiter != "," or self._has_spaced_header or ", " not in line or '"' in line:
            return False
        return len(row.cells) > len(self._names) or _width(row.cells) > self._width

    def _split(self, is_quoted: bool) -> Iterator[TableRow]:
        number, taken = self._number, list[str]()

        def texts() -> Iterator[str]:
            for _, line in islice(self._read(), self._header.start, None):
                taken.append(text := line.rstrip("\r\n") + "\n")
                yield text

        reader = csv.reader(
            texts(),
            delimiter=self._delimiter,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            skipinitialspace=self._is_spaced,
            strict=True,
        )
        try:
            for cells in reader:
                yield TableRow(number, cells, taken)
                number, taken = number + len(taken), []
        except csv.Error as error:
            cause = f"a quote in this row is not closed or doubled ({error})"
            raise bad_record(number, f"{cause}; mend it, or {_UNQUOTED}") from None


def _column_names(number: int, header: list[str], fields: Sequence[str]) -> list[str]:
    """A column that the template uses has the template's spelling, and a repeat has a number."""
    spellings = {_column_key(field): field for field in ("custom_id", *fields)}
    names = [spellings.get(_column_key(cell), cell.strip()) for cell in header]
    for field in ("custom_id", *fields):
        if names.count(field) > 1 or (field in fields and field not in names):
            raise bad_record(number, f"{{{field}}} must name exactly one column; rename the others")
    for index, name in enumerate(names):
        if name and names.index(name) < index:
            names[index] = f"{name} (column {index + 1})"
    return names


def _find_header(top: list[tuple[int, str]], fields: Sequence[str], delimiters: str) -> HeaderRow:
    """The first row that names all of the fields. Only titles may stand above it.

    Of the delimiters that split it into the most cells, the first is taken.
    """
    texts, wanted = [text for _, text in top], set(map(_column_key, fields))
    readings = {each: list(_candidate_headers(texts, each)) for each in delimiters}
    rows = [row for reading in readings.values() for row in reading]
    rows.sort(key=lambda row: (row.start, -len(row.cells)))
    header = next((row for row in rows if wanted <= set(map(_column_key, row.cells))), None)
    if header and _has_only_titles_above(header, texts, readings):
        return header
    first = rows[0].cells
    missing = next(field for field in fields if _column_key(field) not in map(_column_key, first))
    if header is None:
        raise missing_field(top[0][0], missing, first)
    raise bad_record(
        top[0][0],
        f"the template's {{{missing}}} is not among {first!r:.300}; name one of those, or, if line "
        f"{top[header.start][0]} is the header and not a record, delete the lines above it",
    )


def _column_key(name: str) -> str:
    return name.strip().casefold()


def _width(cells: list[str]) -> int:
    """The number of cells without the empty ones at the end, which are a spreadsheet's padding."""
    return max((index for index, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _candidate_headers(texts: list[str], delimiter: str) -> Iterator[HeaderRow]:
    """Each row, as it would be if it were the header."""
    reader, start = csv.reader(texts, delimiter=delimiter, skipinitialspace=True), 0
    for cells in reader:
        yield HeaderRow(start, delimiter, cells)
        start = reader.line_num


def _has_only_titles_above(
    header: HeaderRow, texts: list[str], readings: dict[str, list[HeaderRow]]
) -> bool:
    """A row with data above it may be a record that happens to hold the fields' names."""
    rows, columns = readings[header.delimiter], _width(header.cells)
    index = rows.index(header)
    above = [row for row in rows[:index] if not texts[row.start].startswith("sep=")]
    if not any(_width(row.cells) for row in above):
        return True
    following = next((row for row in rows[index + 1 :] if _width(row.cells)), header)
    if columns == 1 or len(following.cells) < columns:
        return False
    for other in readings.keys() - {header.delimiter}:
        if texts[0].count(other) == texts[header.start].count(other) > 0:
            return False
    is_set_apart = not _width(above[-1].cells)
    return all(
        _width(row.cells) < columns or (is_set_apart and _is_prose(texts[row.start], row.delimiter))
        for row in above
    )


def _is_prose(text: str, delimiter: str) -> bool:
    """Whether a space follows every delimiter, as in the title "Reviews, 2026"."""
    return text.count(delimiter) == text.count(f"{delimiter} ")


class QuoteEvidence:
    """Whether a table's quotes enclose cells or are text, judged from a CSV reader's rows."""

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
        self._first_doubtful: TableRow | None = None

    @property
    def suggests_text(self) -> bool:
        is_inconsistent = self._has_needless_quotes and self._has_unquoted_words
        return (self._has_bare_quote or is_inconsistent) and not self.has_written_quotes

    @property
    def doubtful(self) -> TableRow | None:
        """A row whose quotes enclose what could be other cells or rows, if nothing settles it."""
        is_settled = self.has_written_quotes and not self._has_bare_quote
        return None if is_settled else self._first_doubtful

    def add(self, row: TableRow) -> None:
        if '"' not in row.lines[0]:
            self._has_unquoted_words |= " " in row.lines[0]
            return
        plain = [line.removesuffix("\n").split(self._delimiter) for line in row.lines]
        if len(plain) == 1 and len(plain[0]) == len(row.cells):
            for written, cell in zip(plain[0], row.cells, strict=True):
                self._add_cell(written, cell)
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

    def _add_cell(self, written: str, cell: str) -> None:
        if '"' in cell and written.strip() == cell.strip():
            self._has_bare_quote = True
        elif '"' in cell:
            self.has_written_quotes = True
        elif written.startswith('"') and _PLAIN_TEXT.fullmatch(cell):
            self._has_needless_quotes = True


def _is_quoted_by_ids(rows: Iterable[TableRow], delimiter: str) -> bool | None:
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
