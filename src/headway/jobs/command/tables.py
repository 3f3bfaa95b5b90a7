"""Reads records from CSV or JSON Lines."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, dropwhile, islice
from pathlib import Path

from headway.jobs.command.template import BRACES
from headway.jobs.input import parse_object
from headway.jobs.text import BadLine, Clipped, lines, open_text
from headway.protocols.parsing import Json

MAX_RECORD = 64 * 2**20
"""In characters."""
HEADER_WITHIN = 20
_DELIMITERS = ",;\t|"

Numbered = Iterator[tuple[int, str]]


def read_records(
    path: Path, fields: Sequence[str], encoding: str | None
) -> Iterator[tuple[int, Json]]:
    """Each has all of `fields`, and comes with its line's number. Raises `BadLine`."""
    with open_text(path, encoding) as file:
        rest = dropwhile(lambda line: not line[1].strip(), _whole(lines(file, MAX_RECORD)))
        if first := next(rest, None):
            is_json = first[1].lstrip().startswith("{") or "json" in path.suffix.lower()
            yield from (_objects if is_json else _rows)(chain([first], rest), fields)


def _whole(numbered: Numbered) -> Numbered:
    try:
        for number, line in numbered:
            if isinstance(line, Clipped):
                break
            yield number, line
        else:
            return
    except BadLine as error:
        raise _bad(None, f"{error}, or give its --encoding, such as cp1252") from None
    raise _bad(number, f"it is longer than the limit of {MAX_RECORD:,} characters")


def _objects(numbered: Numbered, fields: Sequence[str]) -> Iterator[tuple[int, Json]]:
    for number, line in numbered:
        if line.strip():
            record = parse_object(number, line)
            if missing := [field for field in fields if field not in record]:
                raise _lacking(number, missing[0], list(record))
            yield number, record


def _rows(numbered: Numbered, fields: Sequence[str]) -> Iterator[tuple[int, Json]]:
    csv.field_size_limit(MAX_RECORD)
    top = list(islice(numbered, HEADER_WITHIN))
    start, delimiter = _find_header(top, fields)
    texts = (re.sub(r"\r\n?$", "\n", line) for _, line in chain(top[start:], numbered))
    reader = csv.reader(texts, delimiter=delimiter, strict=True, skipinitialspace=True)
    number = first = top[start][0]
    try:
        header = next(reader)
        names = _names(number, header, fields)
        while (number := first + reader.line_num) and (cells := next(reader, None)) is not None:
            if any(map(str.strip, cells)) and (cells != header or len(header) == 1):
                yield number, _record(number, names, cells, fields, delimiter)
    except csv.Error as error:
        raise _bad(number, f"a quote in this row is not closed or doubled ({error})") from None


def _find_header(top: list[tuple[int, str]], fields: Sequence[str]) -> tuple[int, str]:
    """The first line that names all of the fields, which also tells the delimiter."""
    wanted, widest = set(map(_key, fields)), (top[0][0], list[str]())
    for index, (number, line) in enumerate(top):
        splits = {
            each: next(csv.reader([line], delimiter=each, skipinitialspace=True), [])
            for each in _DELIMITERS
        }
        for delimiter, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            if wanted <= set(map(_key, cells)):
                return index, delimiter
            if index == 0 and len(cells) > len(widest[1]):
                widest = number, cells
    missing = next(field for field in fields if _key(field) not in map(_key, widest[1]))
    raise _lacking(widest[0], missing, widest[1])


def _names(number: int, header: list[str], fields: Sequence[str]) -> list[str]:
    """A column that the template uses has the template's spelling."""
    spellings = {_key(field): field for field in ("custom_id", *fields)}
    names = [spellings.get(_key(cell), cell.strip()) for cell in header]
    for field in fields:
        if names.count(field) != 1:
            raise _bad(number, f"{{{field}}} must name exactly one column; rename the others")
    return names


def _record(
    number: int, names: list[str], cells: list[str], fields: Sequence[str], delimiter: str
) -> Json:
    record = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    if any(map(str.strip, cells[len(names) :])) or not record.keys() >= set(fields):
        raise _bad(
            number,
            f"the row has {len(cells)} cells, and the header {len(names)}; text with "
            f"{delimiter!r} or a line break in it must be in double quotes",
        )
    return record


def _key(name: str) -> str:
    return name.strip().casefold()


def _lacking(number: int, field: str, found: list[str]) -> BadLine:
    return _bad(number, f"the template's {{{field}}} is not among {found!r:.300}; {BRACES}")


def _bad(number: int | None, cause: str) -> BadLine:
    return BadLine(number, "invalid_record", cause)
