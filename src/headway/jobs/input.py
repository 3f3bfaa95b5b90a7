"""Reads OpenAI's batch input, one request to a line, in any common encoding."""

import json
import math
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from headway.exceptions import InvalidRequest
from headway.protocols.openai.errors import ErrorReply
from headway.protocols.parsing import MAX_BODY_BYTES, check_complexity, load_json
from headway.protocols.routes import METHODS
from headway.validation.values import Json

MAX_LINES = 1_000_000
MAX_ID_LENGTH = 512
_EDGE = 4096
"""How many characters are kept from each end of a truncated line."""

_CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*("(?:[^"\\]|\\.){1,3072}")')
_TOO_LARGE = f"the line is larger than the limit of {MAX_BODY_BYTES >> 20} MiB"

NumberedLines = Iterator[tuple[int, str]]


class BadLine(InvalidRequest):
    def __init__(self, line: int | None, code: str, cause: str, field: str | None = None) -> None:
        super().__init__(f"line {line}: {cause}" if line else cause, field)
        self.line = line
        self.code = code


class TruncatedLine(str):
    """The start and end of a line that is too long to keep in memory."""


@dataclass(frozen=True)
class InputLine:
    number: int
    custom_id: str
    body: Json | ErrorReply
    """A body past the limits of a request fails alone, as it would over HTTP."""
    url: str | None = None


def read_requests(path: Path, endpoint: str | None) -> Iterator[InputLine | BadLine]:
    """`endpoint` defaults to the first line's. The caller checks for repeated ids."""
    count = 0
    with open_text(path) as file:
        try:
            for number, line in lines(file, MAX_BODY_BYTES):
                if line.isspace() or not line:
                    continue
                if (count := count + 1) > MAX_LINES:
                    cause = f"a batch may have at most {MAX_LINES:,} requests; split the file"
                    raise BadLine(number, "too_many_tasks", cause)
                try:
                    yield (request := _parse_request(number, line, endpoint))
                    endpoint = endpoint or request.url
                except BadLine as fault:
                    yield fault
        except BadLine as fault:
            yield fault
            return
    if not count:
        yield BadLine(None, "empty_file", "the file has no requests")


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    """Opens UTF-8, 16 or 32 by default. Undecodable bytes are kept, for `lines` to report."""
    with path.open("rb") as file:
        encoding = encoding or json.detect_encoding(file.read(4))
    try:
        return path.open(encoding=encoding, errors="surrogateescape", newline="")
    except LookupError:
        raise InvalidRequest(f"there is no text encoding {encoding!r:.60}", "encoding") from None


def lines(file: TextIO, longest: int) -> NumberedLines:
    """Yields lines with their endings, numbered from 1. Only CR and LF end a line."""
    number = 0
    try:
        while line := file.readline(longest + 1):
            number += 1
            if len(line) > longest:
                line = _truncate(line, file)
            elif not line.isascii():
                line.encode()
                line = line.removeprefix("\ufeff")  # where files have been joined
            yield number, line
    except UnicodeError as error:
        name = file.encoding.upper().removesuffix("-SIG")
        at = number if isinstance(error, UnicodeEncodeError) else None
        cause = f"the text is not {name}; save the file as UTF-8"
        raise BadLine(at, "invalid_encoding", cause) from None


def _truncate(start: str, file: TextIO) -> TruncatedLine:
    end = start[-_EDGE:]
    while not end.endswith(("\n", "\r")) and (more := file.readline(2**20)):
        end = (end + more)[-_EDGE:]
    return TruncatedLine(start[:_EDGE] + end)


def parse_object(number: int, line: str) -> Json:
    """`NaN` is how Python writes a value that pandas lacks, so it is read as null."""
    if line.lstrip().startswith("["):
        raise _not_an_object(number, "opens a list; write its items one to a line")
    try:
        value = load_json(line.encode())
    except ValueError as error:
        cause = re.sub(r" at line \d+ column", " at column", str(error))
        raise _not_an_object(number, f"is not valid JSON ({cause})") from None
    if not isinstance(value, dict):
        raise _not_an_object(number, f"is {reprlib.repr(value)}")
    return {name: _without_nan(each) for name, each in value.items()} if "NaN" in line else value


def _without_nan(value: object) -> object:
    match value:
        case dict():
            return {name: _without_nan(each) for name, each in value.items()}
        case list():
            return list(map(_without_nan, value))
    return None if isinstance(value, float) and math.isnan(value) else value


def repeated(number: int, custom_id: str, earlier: int) -> BadLine:
    cause = f"the custom_id {custom_id!r:.100} is also on line {earlier}"
    return BadLine(number, "duplicate_custom_id", cause, "custom_id")


def _not_an_object(number: int, problem: str) -> BadLine:
    cause = f"each line must hold one whole JSON object, and this {problem}"
    return BadLine(number, "invalid_json_line", cause)


def _parse_request(number: int, line: str, endpoint: str | None) -> InputLine:
    if isinstance(line, TruncatedLine) or len(raw := line.encode()) > MAX_BODY_BYTES:
        return _unparsed(number, line, ErrorReply(413, _TOO_LARGE))
    try:
        check_complexity(raw)
    except InvalidRequest as error:
        return _unparsed(number, line, ErrorReply.of(error))

    request = parse_object(number, line)

    def require(field: str, holds: bool, rule: str, code: str = "invalid_parameter") -> None:
        if field not in request and not holds:
            raise BadLine(number, "missing_required_parameter", f"{field} is required", field)
        if not holds:
            got = reprlib.repr(request[field])
            raise BadLine(number, code, f"{field} must be {rule}; got {got}", field)

    is_id = _is_id(request.get("custom_id"))
    require("custom_id", is_id, f"1 to {MAX_ID_LENGTH} characters of text")
    require("method", request.get("method", "POST") in ("POST", "post"), "POST", "invalid_method")
    url, urls = request.get("url"), [endpoint] if endpoint else list(METHODS)
    rule = f"the batch's endpoint, {endpoint}" if endpoint else f"one of {', '.join(urls)}"
    require("url", url is None or url in urls, rule, "mismatched_endpoint")
    require("body", isinstance(request.get("body"), dict), "a JSON object")
    return InputLine(number, request["custom_id"], request["body"], url)


def _unparsed(number: int, line: str, refusal: ErrorReply) -> InputLine:
    """Finds the id of a line too large to parse. Quotes in strings are escaped, so only a key
    can match the pattern."""
    if line.lstrip().startswith("{") and (found := _CUSTOM_ID.search(line)):
        with suppress(ValueError):
            if _is_id(custom_id := load_json(found[1].encode())):
                return InputLine(number, custom_id, refusal)
    raise _not_an_object(number, f"has no custom_id, and {refusal.message}")


def _is_id(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_ID_LENGTH
