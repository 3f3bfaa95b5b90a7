"""Reads records from CSV or TSV."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from headway.client.batch.header import HEADER_WITHIN, find_header, key, width
from headway.client.batch.quoting import OFTEN_UNQUOTED, QuoteSigns, Row, is_quoted_by_ids
from headway.jobs.input import MAX_RECORD, BadLine, Numbered, bad_record
from headway.protocols.parsing import Json

_UNQUOTED = "if quotes are only text in this file, give --quoting none"


class Table:
    def __init__(
        self,
        read: Callable[[], Numbered],
        fields: Sequence[str],
        delimiters: str,
        is_quoted: bool | None,
    ) -> None:
        """`read` gives the lines anew at each call. If `is_quoted` is None, the rows must tell."""
        csv.field_size_limit(MAX_RECORD)
        self._read = read
        self._fields = fields
        top = list(islice(read(), HEADER_WITHIN))
        self._header = find_header(top, fields, delimiters)
        self._delimiter = self._header.delimiter
        self._number, text = top[self._header.start]
        self.notice = None
        if self._header.start:
            self.notice = f"The header is on line {self._number}; the lines above it are left out."
        self._is_spaced = self._has_spaced_header = f"{self._delimiter} " in text
        self._names = _names(self._number, self._header.cells, fields)
        self._width = width(self._header.cells)
        self._is_quoted = self._finds_quoting(text) if is_quoted is None else is_quoted

    def records(self) -> Iterator[tuple[int, Json]]:
        """Each has all of the fields, and comes with its line's number. Raises `BadLine`."""
        for row in self._rows(is_quoted=self._is_quoted):
            record = {}
            for place, (name, cell) in enumerate(zip(self._names, row.cells, strict=False), 1):
                if name or (cell and place > 1):  # a first column without a name is pandas' index
                    record[name or f"(column {place})"] = cell
            yield row.number, record

    def _finds_quoting(self, header_line: str) -> bool:
        """Quotes enclose cells unless the file shows otherwise. Raises if it could be either."""
        signs = QuoteSigns(header_line, self._delimiter, range(self._width, len(self._names) + 1))
        may_be_plain = self._delimiter in OFTEN_UNQUOTED
        try:
            for row in self._rows(is_quoted=True):
                signs.note(row)
        except BadLine as fault:
            if may_be_plain and not signs.has_written_quotes and self._is_whole_unquoted():
                return False
            if not may_be_plain and not self._is_spaced:
                self._is_spaced = True  # as in `1, "Tides, and the moon"`, typed by hand
                with suppress(BadLine):
                    return self._finds_quoting(header_line)
            raise fault from None
        if may_be_plain and signs.suggest_text and self._is_whole_unquoted():
            return False
        if doubtful := signs.doubtful:
            is_quoted = is_quoted_by_ids(self._rows(is_quoted=True), self._delimiter)
            if is_quoted:
                return True
            if is_quoted is False and not signs.has_written_quotes and self._is_whole_unquoted():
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

    def _rows(self, *, is_quoted: bool) -> Iterator[Row]:
        """Those that are records."""
        header = [key(cell) for cell in self._header.cells[: self._width]]
        needed = max(map(self._names.index, self._fields)) + 1
        for row in islice(self._split(is_quoted), 1, None):
            cells = row.cells
            if not any(map(str.strip, cells)):
                continue
            if len(header) > 1 and key(cells[0]) in header:  # where files have been joined
                if (names := [key(cell) for cell in cells[: width(cells)]]) == header:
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

    def _overflows(self, row: Row) -> bool:
        """Empty cells at the end are padding, unless an unquoted comma has pushed them there."""
        if width(row.cells) > len(self._names):
            return True
        line = row.lines[0]
        if self._delimiter != "," or self._has_spaced_header or ", " not in line or '"' in line:
            return False
        return len(row.cells) > len(self._names) or width(row.cells) > self._width

    def _split(self, is_quoted: bool) -> Iterator[Row]:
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
                yield Row(number, cells, taken)
                number, taken = number + len(taken), []
        except csv.Error as error:
            cause = f"a quote in this row is not closed or doubled ({error})"
            raise bad_record(number, f"{cause}; mend it, or {_UNQUOTED}") from None


def _names(number: int, header: list[str], fields: Sequence[str]) -> list[str]:
    """A column that the template uses has the template's spelling, and a repeat has a number."""
    spellings = {key(field): field for field in ("custom_id", *fields)}
    names = [spellings.get(key(cell), cell.strip()) for cell in header]
    for field in ("custom_id", *fields):
        if names.count(field) > 1 or (field in fields and field not in names):
            raise bad_record(number, f"{{{field}}} must name exactly one column; rename the others")
    for place, name in enumerate(names):
        if name and names.index(name) < place:
            names[place] = f"{name} (column {place + 1})"
    return names
