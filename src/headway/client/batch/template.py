"""A prompt with places for a record's fields."""

import json
import re

from headway.exceptions import InvalidRequest
from headway.jobs.input import BadLine, bad_record
from headway.protocols.parsing import Json

_PLACE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_BRACES = "write {{ and }} for braces that are part of the prompt"


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self.fields = list(dict.fromkeys(filter(None, _PLACE.findall(text))))
        if not self.fields:
            raise InvalidRequest(
                'template must name a field in braces, as in "Summarise: {text}"', "template"
            )

    def fill(self, record: Json) -> str:
        """Braces in the record's own text stay as they are."""
        return _PLACE.sub(lambda at: _text(record[at[1]]) if at[1] else at[0][0], self._text)


def lacking(number: int, field: str, found: list[str]) -> BadLine:
    return bad_record(number, f"the template's {{{field}}} is not among {found!r:.300}; {_BRACES}")


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
