"""Reads records from JSON Lines, or from a JSON list."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

from headway.client.batch.template import lacking
from headway.jobs.input import MAX_RECORD, Numbered, bad_record, parse_object
from headway.protocols.parsing import Json

_AS_LINES = 'write one object to a line, as pandas does with to_json(orient="records", lines=True)'
_GAP = re.compile(r"[\s,]*")


class Objects:
    notice = None

    def __init__(self, read: Callable[[], Numbered], fields: Sequence[str]) -> None:
        self._read = read
        self._fields = fields

    def records(self) -> Iterator[tuple[int, Json]]:
        """Each has all of the fields, and comes with its line's number. Raises `BadLine`."""
        texts: Numbered = (each for each in self._read() if each[1].strip())
        if (top := list(islice(texts, 2))) and top[0][1].lstrip().startswith("["):
            top, texts = [], _items(self._read())
        for number, text in chain(top, texts):
            record = parse_object(number, text)
            if len(top) == 1 and _holds_columns(record):
                cause = "this may be a whole table, column by column"
                raise bad_record(number, f"{cause}; {_AS_LINES}, or give the record a custom_id")
            if missing := [field for field in self._fields if field not in record]:
                raise lacking(number, missing[0], list(record))
            yield number, record


def _holds_columns(record: Json) -> bool:
    """As `DataFrame.to_json()` and a dict of lists do."""
    shapes = {len(each) if isinstance(each, dict | list) else 0 for each in record.values()}
    return len(shapes) == 1 and shapes.pop() > 1


def _items(numbered: Numbered) -> Numbered:
    """The text of each item of a list, which has to be held whole."""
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
