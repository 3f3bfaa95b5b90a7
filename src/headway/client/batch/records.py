"""Files of plain records: their lines, the JSON formats, and the template that makes prompts."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, dropwhile, islice
from pathlib import Path

from headway.exceptions import InvalidRequest
from headway.jobs.input import BadLine, NumberedLines, TruncatedLine, lines, open_text, parse_object
from headway.validation.values import Json

MAX_RECORD = 64 * 2**20
"""The most characters in a record, or in a JSON list of records."""

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_BRACES = "write {{ and }} for braces that are part of the prompt"
_AS_LINES = 'write one object to a line, as pandas does with to_json(orient="records", lines=True)'
_GAP = re.compile(r"[\s,]*")


class PromptTemplate:
    """A prompt with placeholders, such as `{text}`, for a record's fields."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.fields = list(dict.fromkeys(filter(None, _PLACEHOLDER.findall(text))))
        if not self.fields:
            raise InvalidRequest(
                'template must name a field in braces, as in "Summarise: {text}"', "template"
            )

    def fill(self, record: Json) -> str:
        """Braces in the record's own text stay as they are."""
        return _PLACEHOLDER.sub(lambda at: _text(record[at[1]]) if at[1] else at[0][0], self._text)


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def record_lines(path: Path, encoding: str | None) -> NumberedLines:
    """The lines of a file of records, from the first that is not blank. Raises `BadLine`."""
    with open_text(path, encoding) as file:
        try:
            for number, line in dropwhile(lambda at: not at[1].strip(), lines(file, MAX_RECORD)):
                if isinstance(line, TruncatedLine):
                    break
                yield number, line
            else:
                return
        except BadLine as error:
            raise bad_record(None, f"{error}, or give its --encoding, such as cp1252") from None
    raise bad_record(number, f"it is longer than the limit of {MAX_RECORD:,} characters")


def bad_record(line: int | None, cause: str) -> BadLine:
    return BadLine(line, "invalid_record", cause)


def missing_field(number: int, field: str, found: list[str]) -> BadLine:
    return bad_record(number, f"the template's {{{field}}} is not among {found!r:.300}; {_BRACES}")


class JsonRecords:
    """The records of a JSON Lines file, or of a JSON list."""

    notice = None

    def __init__(self, read: Callable[[], NumberedLines], fields: Sequence[str]) -> None:
        self._read = read
        self._fields = fields

    def records(self) -> Iterator[tuple[int, Json]]:
        """Yields each line number with a record that has all of the fields. Raises `BadLine`."""
        texts: NumberedLines = (each for each in self._read() if each[1].strip())
        if (top := list(islice(texts, 2))) and top[0][1].lstrip().startswith("["):
            top, texts = [], _items(self._read())
        for number, text in chain(top, texts):
            record = parse_object(number, text)
            if len(top) == 1 and _holds_columns(record):
                cause = "this may be a whole table, column by column"
                raise bad_record(number, f"{cause}; {_AS_LINES}, or give the record a custom_id")
            if missing := [field for field in self._fields if field not in record]:
                raise missing_field(number, missing[0], list(record))
            yield number, record


def _holds_columns(record: Json) -> bool:
    """Whether it looks like a whole table, as `DataFrame.to_json()` or a dict of lists gives."""
    shapes = {len(each) if isinstance(each, dict | list) else 0 for each in record.values()}
    return len(shapes) == 1 and shapes.pop() > 1


def _items(numbered: NumberedLines) -> NumberedLines:
    """The text of each item of a JSON list. The whole list is read into memory."""
    first, pieces, size = 0, [], 0
    for number, line in numbered:
        first = first or number
        pieces.append(line.rstrip("\r\n"))
        if (size := size + len(line)) > MAX_RECORD:
            cause = f"a JSON list may have at most {MAX_RECORD:,} characters"
            raise bad_record(number, f"{cause}; {_AS_LINES}")
    text, decoder = "\n".join(pieces), json.JSONDecoder()
    try:
        count = len(decoder.decode(text))
    except (ValueError, RecursionError) as error:
        cause = f"the file is not one JSON list ({getattr(error, 'msg', 'too deep or large')})"
        raise bad_record(first + getattr(error, "lineno", 1) - 1, f"{cause}; {_AS_LINES}") from None
    number, start, end = first, 0, text.index("[") + 1
    for _ in range(count):
        gap = _GAP.match(text, end)
        assert gap
        number += text.count("\n", start, start := gap.end())
        end = decoder.raw_decode(text, start)[1]
        yield number, text[start:end]
