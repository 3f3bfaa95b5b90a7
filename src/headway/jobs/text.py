"""Reads a text file's lines, however it was saved."""

import json
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path
from typing import TextIO

from headway.exceptions import InvalidRequest

MAX_RECORD = 64 * 2**20
"""In characters."""
_EDGE = 4096

Numbered = Iterator[tuple[int, str]]


class BadLine(InvalidRequest):
    def __init__(self, line: int | None, code: str, cause: str, field: str | None = None) -> None:
        super().__init__(f"line {line}: {cause}" if line else cause, field)
        self.line = line
        self.code = code


def bad_record(line: int | None, cause: str) -> BadLine:
    return BadLine(line, "invalid_record", cause)


class Clipped(str):
    """The two ends of a line that was too long to hold."""


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    """UTF-8, 16 or 32 unless told. Bytes that do not decode are left for `lines` to place."""
    with path.open("rb") as file:
        encoding = encoding or json.detect_encoding(file.read(4))
    try:
        return path.open(encoding=encoding, errors="surrogateescape", newline="")
    except LookupError:
        raise InvalidRequest(f"there is no text encoding {encoding!r:.60}", "encoding") from None


def lines(file: TextIO, longest: int) -> Numbered:
    """Numbered from 1, with their ends. Only CR and LF end a line."""
    number = 0
    try:
        while line := file.readline(longest + 1):
            number += 1
            if len(line) > longest:
                line = _clip(line, file)
            elif not line.isascii():
                line.encode()
                line = line.removeprefix("\ufeff")  # where files have been joined
            yield number, line
    except UnicodeError as error:
        name = file.encoding.upper().removesuffix("-SIG")
        place = number if isinstance(error, UnicodeEncodeError) else None
        cause = f"the text is not {name}; save the file as UTF-8"
        raise BadLine(place, "invalid_encoding", cause) from None


def record_lines(path: Path, encoding: str | None) -> Numbered:
    """The lines of a file of records, from the first that is not blank. Raises `BadLine`."""
    with open_text(path, encoding) as file:
        try:
            for number, line in dropwhile(lambda at: not at[1].strip(), lines(file, MAX_RECORD)):
                if isinstance(line, Clipped):
                    break
                yield number, line
            else:
                return
        except BadLine as error:
            raise bad_record(None, f"{error}, or give its --encoding, such as cp1252") from None
    raise bad_record(number, f"it is longer than the limit of {MAX_RECORD:,} characters")


def _clip(start: str, file: TextIO) -> Clipped:
    end = start[-_EDGE:]
    while not end.endswith(("\n", "\r")) and (more := file.readline(2**20)):
        end = (end + more)[-_EDGE:]
    return Clipped(start[:_EDGE] + end)
