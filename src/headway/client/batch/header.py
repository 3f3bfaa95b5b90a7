"""Finds the header of a CSV or TSV file, which also tells its delimiter."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from headway.client.batch.template import lacking
from headway.jobs.input import bad_record

HEADER_WITHIN = 20


@dataclass(frozen=True)
class Header:
    start: int
    """How many of the lines come before it."""
    delimiter: str
    cells: list[str]


def find_header(top: list[tuple[int, str]], fields: Sequence[str], delimiters: str) -> Header:
    """The first row that names all of the fields. Only titles may stand above it.

    Of the delimiters that split it into the most cells, the first is taken.
    """
    texts, wanted = [text for _, text in top], set(map(key, fields))
    readings = {each: list(_rows(texts, each)) for each in delimiters}
    rows = [row for reading in readings.values() for row in reading]
    rows.sort(key=lambda row: (row.start, -len(row.cells)))
    header = next((row for row in rows if wanted <= set(map(key, row.cells))), None)
    if header and _has_only_titles_above(header, texts, readings):
        return header
    first = rows[0].cells
    missing = next(field for field in fields if key(field) not in map(key, first))
    if header is None:
        raise lacking(top[0][0], missing, first)
    raise bad_record(
        top[0][0],
        f"the template's {{{missing}}} is not among {first!r:.300}; name one of those, or, if line "
        f"{top[header.start][0]} is the header and not a record, delete the lines above it",
    )


def key(name: str) -> str:
    return name.strip().casefold()


def width(cells: list[str]) -> int:
    """Without the empty cells at the end, with which a spreadsheet pads its rows."""
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _rows(texts: list[str], delimiter: str) -> Iterator[Header]:
    """Each row, as it would be if it were the header."""
    reader, start = csv.reader(texts, delimiter=delimiter, skipinitialspace=True), 0
    for cells in reader:
        yield Header(start, delimiter, cells)
        start = reader.line_num


def _has_only_titles_above(
    header: Header, texts: list[str], readings: dict[str, list[Header]]
) -> bool:
    """If not, it may be a record that happens to hold the fields' names."""
    rows, columns = readings[header.delimiter], width(header.cells)
    place = rows.index(header)
    above = [row for row in rows[:place] if not texts[row.start].startswith("sep=")]
    if not any(width(row.cells) for row in above):
        return True
    following = next((row for row in rows[place + 1 :] if width(row.cells)), header)
    if columns == 1 or len(following.cells) < columns:
        return False
    for other in readings.keys() - {header.delimiter}:
        if texts[0].count(other) == texts[header.start].count(other) > 0:
            return False
    is_set_apart = not width(above[-1].cells)
    return all(
        width(row.cells) < columns or (is_set_apart and _is_prose(texts[row.start], row.delimiter))
        for row in above
    )


def _is_prose(text: str, delimiter: str) -> bool:
    """As "Reviews, 2026" is."""
    return text.count(delimiter) == text.count(f"{delimiter} ")
