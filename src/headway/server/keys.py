"""API keys: the ones that a server accepts, whom each stands for, and the file that lists them."""

import logging
import re
import signal
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from hashlib import sha256
from math import inf
from pathlib import Path
from secrets import compare_digest
from typing import Any

from headway.exceptions import InvalidRequest
from headway.urgency import DEFAULT_URGENCY, NAMED_PRIORITIES, Urgency, parse_priority

logger = logging.getLogger("headway.serve")

PRINCIPAL_KEY = "headway.principal"
"""The entry of an ASGI scope that holds the request's `Principal`."""

_KEY_RULE = "one or more ASCII characters, without spaces"
_FIELDS = ("key", "tenant", "admin", "priority", "best_priority")
_LAYOUT = "give each key a table that starts with the line [[keys]]"


@dataclass(frozen=True)
class Principal:
    """The tenant and rights that an API key stands for. It does not hold the key."""

    tenant: str = DEFAULT_URGENCY.tenant
    admin: bool = False
    priority: float | None = None
    """The default priority of its requests."""
    best_priority: float = -inf

    def urgency(self) -> Urgency:
        """The urgency of a request for which nothing has chosen a priority."""
        priority = max(DEFAULT_URGENCY.priority, self.best_priority)
        return Urgency(priority, tenant=self.tenant, best_priority=self.best_priority)


OPERATOR = Principal(admin=True)
"""The holder of `--api-key`, and anybody on a server without keys."""


def principal_of(scope: Mapping[str, Any]) -> Principal:
    principal: Principal = scope.get(PRINCIPAL_KEY, OPERATOR)
    return principal


class ApiKeys:
    """A server's keys, held only as digests, so they are safe to log or send to another process."""

    def __init__(self, api_key: str | None = None, path: Path | None = None) -> None:
        """`api_key` is an admin key beside those in the file. Raises `InvalidRequest`."""
        check_key("api_key", api_key)
        self._admins = {} if api_key is None else {sha256(api_key.encode()).digest(): OPERATOR}
        self._path = path and path.expanduser().absolute()
        self._principals = self._read()

    def authenticate(self, key: bytes) -> Principal | None:
        """Compares with every key's digest in constant time, so the timing reveals no key."""
        digest = sha256(key).digest()
        found = [each for known, each in self._principals.items() if compare_digest(known, digest)]
        return found[0] if found else None

    def replace(self, other: "ApiKeys") -> None:
        vars(self).update(vars(other))

    def reload(self) -> None:
        try:
            self._principals = self._read()
        except InvalidRequest as error:
            logger.error("The old keys stay in force: %s", error)
        else:
            logger.warning("Reloaded %s. Keys in force: %d.", self._path, len(self._principals))

    def reload_on_hangup(self) -> None:
        """Call this before models load, or a SIGHUP during start-up would end the process."""
        signal.signal(signal.SIGHUP, lambda *_: self.reload())

    def _read(self) -> dict[bytes, Principal]:
        listed = read_key_file(self._path) if self._path else {}
        # The file goes last, so that a key that is in both has the limits that were written for it.
        return self._admins | {sha256(key.encode()).digest(): each for key, each in listed.items()}


def check_key(name: str, key: str | None) -> None:
    if key is not None and not _is_key(key):
        raise InvalidRequest(f"{name} must be {_KEY_RULE}", name)


def _is_key(value: object) -> bool:
    """An empty key is most often an unset shell variable, and must not open the server to all."""
    return isinstance(value, str) and re.fullmatch(r"[!-~]+", value) is not None


class _FileError(Exception):
    """A key may have been typed anywhere in the file, so the message never quotes the file."""


def read_key_file(path: Path) -> dict[str, Principal]:
    """Returns each key's principal, in the file's order. Raises `InvalidRequest`."""
    try:
        return _principals(_entries(path))
    except _FileError as error:
        raise InvalidRequest(f"cannot use the keys file {path}: {error}") from None


def _entries(path: Path) -> list[dict[str, object]]:
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise _FileError(error.strerror) from None
    except UnicodeError:
        raise _FileError("it is not UTF-8 text; save it as that") from None
    except tomllib.TOMLDecodeError as error:
        raise _FileError(_without_quotations(str(error))) from None
    entries = document.get("keys", [])
    if document.keys() - {"keys"}:
        raise _FileError(f"it has something outside the [[keys]] tables; {_LAYOUT}")
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise _FileError(f"keys is not a list of tables; {_LAYOUT}")
    if not entries:
        raise _FileError(f"it has no keys; {_LAYOUT}")
    return entries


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


def _principals(entries: list[dict[str, object]]) -> dict[str, Principal]:
    principals: dict[str, Principal] = {}
    for number, entry in enumerate(entries, 1):
        try:
            _check_fields(entry)
            if not _is_key(entry["key"]):
                raise _FileError(f"key must be {_KEY_RULE}, in quotes")
            if (key := str(entry["key"])) in principals:
                raise _FileError(f"its key is also that of entry {list(principals).index(key) + 1}")
            principals[key] = _principal(entry)
        except _FileError as error:
            raise _FileError(f"in entry {number}, {error}") from None
    return principals


def _check_fields(entry: dict[str, object]) -> None:
    for name in entry:
        if name not in _FIELDS:
            meant = get_close_matches(name.lower(), _FIELDS, n=1)
            problem = f"{meant[0]} is misspelt" if meant else "a field is unknown"
            raise _FileError(f"{problem}; the fields are {', '.join(_FIELDS)}")
    for name in ("key", "tenant"):
        if name not in entry:
            raise _FileError(f"{name} is missing")


def _principal(entry: dict[str, object]) -> Principal:
    tenant, admin = entry["tenant"], entry.get("admin", False)
    # A stray space would make another tenant, which could not see the first one's files.
    if not (isinstance(tenant, str) and tenant.isprintable() and tenant.strip() == tenant != ""):
        raise _FileError("tenant must be a name in quotes, with no space at either end")
    if not isinstance(admin, bool):
        raise _FileError("admin must be true or false, without quotes")
    priority, best = _priority(entry, "priority"), _priority(entry, "best_priority")
    if priority is not None and best is not None and priority < best:
        raise _FileError(
            "priority is better than best_priority allows; the lowest number is the best"
        )
    return Principal(tenant, admin, priority, -inf if best is None else best)


def _priority(entry: dict[str, object], name: str) -> float | None:
    try:
        return parse_priority(entry[name]) if name in entry else None
    except InvalidRequest:
        names = ", ".join(f'"{each}"' for each in NAMED_PRIORITIES)
        raise _FileError(
            f"{name} must be a finite number without quotes, or one of {names}"
        ) from None
