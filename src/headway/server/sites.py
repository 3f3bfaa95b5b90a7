"""The web pages that may call a port, and the host names that it answers to."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from headway.exceptions import InvalidRequest

_ORIGIN = r"\*|[a-z][a-z0-9+.-]*://[^/*?#@]+"
_HOST = r"\*|(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*\.?(:\d+)?"


@dataclass(frozen=True)
class AllowedSites:
    """`allowed_origins` and `allowed_hosts`. Each is None if it was not given."""

    origins: tuple[str, ...] | None = None
    """Spelled as a browser sends them, or "*"."""
    hosts: tuple[str, ...] | None = None
    """Without ports. "*.example.com" stands for the names under it, and "*" for all."""

    @classmethod
    def parse(cls, origins: str | Iterable[str] | None, hosts: str | Iterable[str] | None) -> Self:
        """Each string is a comma-separated list, or a JSON list as vLLM takes."""
        return cls(
            None if origins is None else tuple(map(_origin, _words("allowed_origins", origins))),
            None if hosts is None else tuple(map(_host, _words("allowed_hosts", hosts))),
        )


def host_name(authority: str) -> str:
    """Strips the port from a `Host` header, or from what follows an origin's scheme."""
    return re.sub(r":\d*$", "", authority).removesuffix(".")


def _words(option: str, given: str | Iterable[str]) -> list[str]:
    texts = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(each, str) for each in texts):
        raise InvalidRequest(f"{option} must be a list of strings; got {given!r:.60}", option)
    listed = ",".join(re.sub(r"^\[(.*)\]$", r"\1", each.strip()) for each in texts)
    return re.findall(r'[^\s,"]+', listed.lower())


def _origin(word: str) -> str:
    if not re.fullmatch(_ORIGIN, origin := word.removesuffix("/")):
        raise InvalidRequest(
            "allowed_origins takes * or origins without a path, such as http://localhost:3000; "
            f"got {word!r:.60}",
            "allowed_origins",
        )
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def _host(word: str) -> str:
    if not re.fullmatch(_HOST, word):
        raise InvalidRequest(
            "allowed_hosts takes * or host names without a scheme, such as llm.example.com or "
            f"*.example.com; got {word!r:.60}",
            "allowed_hosts",
        )
    return host_name(word)
