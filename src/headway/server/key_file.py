"""Reads a keys file. A key may have been typed anywhere in it, so no message quotes it."""

import re
import tomllib
from difflib import get_close_matches
from math import inf
from pathlib import Path

from headway.exceptions import InvalidRequest
from headway.server.callers import Caller
from headway.urgency import NAMED_PRIORITIES, parse_priority

KEY_RULE = "one or more ASCII characters, without spaces"

_FIELDS = ("key", "tenant", "admin", "priority", "best_priority")
_LAYOUT = "give each key a table that starts with the line [[keys]]"


class _Fault(Exception):
    pass


def is_key(value: object) -> bool:
    """An empty key is most often an unset shell variable, and must not open the server to all."""
    return isinstance(value, str) and re.fullmatch(r"[!-~]+", value) is not None


def read_key_file(path: Path) -> dict[str, Caller]:
    """By key, in the file's order. Raises `InvalidRequest`."""
    try:
        return _callers(_entries(_document(path)))
    except _Fault as fault:
        raise InvalidRequest(f"cannot use the keys file {path}: {fault}") from None


def _document(path: Path) -> dict[str, object]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise _Fault(error.strerror) from None
    except UnicodeError:
        raise _Fault("it is not UTF-8 text; save it as that") from None
    except tomllib.TOMLDecodeError as error:
        raise _Fault(_without_quotations(str(error))) from None


def _without_quotations(message: str) -> str:
    """tomllib quotes the file in some messages, after their opening words."""
    cause, _, place = message.removesuffix(")").rpartition(" (at ")
    if not cause.startswith(("Expected", "Unescaped")):
        cause = re.split(r"[^A-Za-z ]", cause)[0].strip()
    advice = {
        "Invalid value": "; use straight quotes around text, plain spaces, and true or false",
        "Cannot overwrite a value": f"; {_LAYOUT}",
        "Cannot declare": f" a table twice; {_LAYOUT}",
    }
    return f"it is not valid TOML at {place}: {cause}{advice.get(cause, '')}"


def _entries(document: dict[str, object]) -> list[dict[str, object]]:
    entries = document.get("keys", [])
    if document.keys() - {"keys"}:
        raise _Fault(f"it has something outside the [[keys]] tables; {_LAYOUT}")
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise _Fault(f"keys is not a list of tables; {_LAYOUT}")
    if not entries:
        raise _Fault(f"it has no keys; {_LAYOUT}")
    return entries


def _callers(entries: list[dict[str, object]]) -> dict[str, Caller]:
    callers: dict[str, Caller] = {}
    for number, entry in enumerate(entries, 1):
        try:
            _check_fields(entry)
            if not is_key(entry["key"]):
                raise _Fault(f"key must be {KEY_RULE}, in quotes")
            if (key := str(entry["key"])) in callers:
                raise _Fault(f"its key is also that of entry {list(callers).index(key) + 1}")
            callers[key] = _caller(entry)
        except _Fault as fault:
            raise _Fault(f"in entry {number}, {fault}") from None
    return callers


def _check_fields(entry: dict[str, object]) -> None:
    for name in entry:
        if name not in _FIELDS:
            meant = get_close_matches(name.lower(), _FIELDS, n=1)
            problem = f"{meant[0]} is misspelt" if meant else "a field is unknown"
            raise _Fault(f"{problem}; the fields are {', '.join(_FIELDS)}")
    for name in ("key", "tenant"):
        if name not in entry:
            raise _Fault(f"{name} is missing")


def _caller(entry: dict[str, object]) -> Caller:
    tenant, admin = entry["tenant"], entry.get("admin", False)
    # A stray space would make another tenant, which could not see the first one's files.
    if not (isinstance(tenant, str) and tenant.isprintable() and tenant.strip() == tenant != ""):
        raise _Fault("tenant must be a name in quotes, with no space at either end")
    if not isinstance(admin, bool):
        raise _Fault("admin must be true or false, without quotes")
    priority, best = _priority(entry, "priority"), _priority(entry, "best_priority")
    if priority is not None and best is not None and priority < best:
        raise _Fault("priority is better than best_priority allows; the lowest number is the best")
    return Caller(tenant, admin, priority, -inf if best is None else best)


def _priority(entry: dict[str, object], name: str) -> float | None:
    try:
        return parse_priority(entry[name]) if name in entry else None
    except InvalidRequest:
        names = ", ".join(f'"{each}"' for each in NAMED_PRIORITIES)
        raise _Fault(f"{name} must be a finite number without quotes, or one of {names}") from None
