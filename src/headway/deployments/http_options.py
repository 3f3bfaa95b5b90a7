"""Where apps answer HTTP, as `serve.start` and a config file say it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any, Self

from headway.deployments.options import as_number
from headway.validation.values import SECONDS, TEXT, OptionChecker, Rule, int_rule, refusal


class ProxyLocation(StrEnum):
    """Unless it is disabled, one server runs, on the node of the program that starts it."""

    Disabled = "Disabled"
    HeadOnly = "HeadOnly"
    EveryNode = "EveryNode"


_LOCATION = Rule(
    lambda name: name in (*ProxyLocation, "NoServer"), '"Disabled", "HeadOnly" or "EveryNode"'
)
_CHECKER = OptionChecker(
    host=TEXT,
    port=int_rule("from 1 to 65535", 1, 65535),
    request_timeout_s=SECONDS,
    keep_alive_timeout_s=SECONDS,
    root_path=Rule(lambda path: path == "", "empty; have the proxy keep the whole path instead"),
    location=_LOCATION,
    proxy_location=_LOCATION,
)


@dataclass(frozen=True, kw_only=True)
class HTTPOptions:
    host: str | None = "127.0.0.1"
    """None opens no port."""
    port: int = 8000
    request_timeout_s: float | None = None
    """The `X-Timeout` of requests that have none. 0 is no limit."""
    root_path: str = ""
    keep_alive_timeout_s: float = 90
    """Has no effect."""
    location: str | None = None
    """An older spelling of `proxy_location`."""

    def __post_init__(self) -> None:
        _CHECKER.given(vars(self))
        _CHECKER.check("port", self.port)

    @classmethod
    def _parse(cls, value: Any, proxy_location: str | None) -> Self | None:
        """None if no port is to be opened. Raises `InvalidRequest`."""
        _CHECKER.given({"proxy_location": proxy_location})
        if isinstance(value, Mapping):
            numbers = {k: as_number(v) for k, v in value.items() if k != "host"}
            given = _CHECKER.given({**value, **numbers}, [option.name for option in fields(cls)])
            value = cls(**given | ({"host": value["host"]} if "host" in value else {}))
        options = cls() if value is None else value
        if not isinstance(options, cls):
            raise refusal("http_options", "be a dict or an HTTPOptions", value)
        is_disabled = (options.location or proxy_location) in (ProxyLocation.Disabled, "NoServer")
        return None if is_disabled or options.host is None else options
