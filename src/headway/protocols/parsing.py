"""Turns JSON into a typed body, or into an `InvalidRequest` that names the field at fault."""

import re
import reprlib
from codecs import BOM_UTF8
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import PydanticCustomError, from_json

from headway.exceptions import InvalidRequest

BodyT = TypeVar("BodyT", bound=BaseModel)

MAX_BODY_BYTES = 4 * 2**20
MAX_BODY_BYTES_WITH_IMAGES = 32 * 2**20
"""Anthropic's limit. An agent sends all of a conversation's screenshots again with every turn."""
MAX_DEPTH = 200
"""The parser's own limit on nesting."""
MAX_VALUES = 500_000
MAX_STRUCTURES = 100_000
"""Of lists, objects and keys. Each costs the parser several times what a number does."""
_BASE64_START = re.compile(rb'(?:"data": ?"|;base64,)(?=[\w+/]{1024})')
_GZIP_START = b"\x1f\x8b"
_LONE_SURROGATE = re.compile(
    rb"""\\u[dD](?:
        [89abAB]\w\w (?!\\u[dD][c-fC-F])  # a first half, with no second half after it
      | (?<!\\u[dD][89abAB]\w\w\\u[dD]) [c-fC-F]\w\w  # a second half, with no first half before it
    )""",
    re.VERBOSE,
)


def parse_json(raw: bytes) -> object:
    check_complexity(without_images(raw))
    try:
        return load_json(raw.removeprefix(BOM_UTF8))  # .NET and PowerShell send one
    except ValueError as error:
        if raw.startswith(_GZIP_START):
            raise InvalidRequest(
                "the body is compressed; send it without Content-Encoding"
            ) from None
        if "recursion limit" in str(error):
            raise InvalidRequest(f"the body nests more than {MAX_DEPTH} levels deep") from None
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None


def load_json(raw: bytes) -> Any:
    """Reads a lone surrogate as U+FFFD. Raises `ValueError`."""
    try:
        return from_json(raw)
    except ValueError as error:
        if "hex escape" not in str(error):
            raise
    pieces = _split_at_images(raw)
    pieces[::2] = map(_replace_lone_surrogates, pieces[::2])
    return from_json(b"".join(pieces))


def _replace_lone_surrogates(raw: bytes) -> bytes:
    raw = raw.replace(rb"\\", rb"\u005c")  # so that every backslash left begins an escape
    return _LONE_SURROGATE.sub(rb"\\ufffd", raw)


def check_complexity(raw: bytes) -> None:
    """The parser holds the GIL, so no thread can shield an engine from it: bound its work instead.

    Punctuation inside strings counts too. Telling it apart would take a parser.
    """
    if len(raw) <= MAX_STRUCTURES:
        return
    if raw.count(b",") > MAX_VALUES:
        raise InvalidRequest(f"the body holds more than {MAX_VALUES:,} values; split the request")
    if sum(map(raw.count, (b"[", b"{", b":"))) > MAX_STRUCTURES:
        raise InvalidRequest(
            f"the body holds more than {MAX_STRUCTURES:,} lists, objects and keys; "
            "split the request"
        )


def without_images(raw: bytes) -> bytes:
    """The part of a body that counts towards its limits."""
    return b"".join(_split_at_images(raw)[::2])


def _split_at_images(raw: bytes) -> list[Any]:
    """Like `re.split`: a large body's images are at the odd places, as views, between bytes.

    An image is a long string of base64 with no escape in it. The parser skims such a string, at a
    tenth of what it costs to count its punctuation.
    """
    if len(raw) <= MAX_BODY_BYTES:
        return [raw]
    pieces: list[bytes | memoryview] = []
    taken, end, limit = 0, 0, MAX_BODY_BYTES
    while found := _BASE64_START.search(raw, end, limit):
        start, end = found.end(), raw.find(b'"', found.end())
        if end < 0:
            break
        if raw.find(b"\\", start, end) < 0:
            pieces += raw[taken:start], memoryview(raw)[start:end]
            taken, limit = end, limit + end - start
    return [*pieces, raw[taken:]]


def parse_body(body_type: type[BodyT], value: object) -> BodyT:
    if not isinstance(value, dict):
        raise InvalidRequest(f"the body must be a JSON object; got {reprlib.repr(value)}")
    try:
        return body_type.model_validate(value)
    except ValidationError as error:
        raise _first_problem(error) from None


def _first_problem(error: ValidationError) -> InvalidRequest:
    problem = error.errors(include_url=False)[0]
    if isinstance(cause := problem.get("ctx", {}).get("error"), InvalidRequest):
        return cause
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"])
    field = "".join(steps).removeprefix(".")
    if problem["type"] == "missing":
        return InvalidRequest(f"{field} is required", field)
    rule = problem["msg"].replace("Input should", "must", 1)
    return InvalidRequest(f"{field} {rule}; got {reprlib.repr(problem['input'])}", field)


def expects(description: str) -> WrapValidator:
    """Annotates a type so that it fails with this description, not with one error a branch."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("expected", f"must be {description}") from None

    return WrapValidator(validate)


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, BeforeValidator(_whole)]
"""JSON has one type of number, so 16.0 is as good as 16."""

FAIL_FAST = Field(fail_fast=True)
"""Stops at a list's first wrong item. Otherwise each would build an error."""

TokenIds = Annotated[list[int], FAIL_FAST]
Strings = Annotated[list[str], FAIL_FAST]
StringOrStrings = Annotated[str | Strings, expects("a string or a list of strings")]
