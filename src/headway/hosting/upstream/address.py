"""Where an upstream engine is, and the secrets that open it."""

from dataclasses import dataclass, field
from typing import Self

import httpx

from headway.exceptions import InvalidRequest


@dataclass(frozen=True)
class Address:
    root: str
    """Without `/v1`, a password or a query, so it is safe to show."""
    query: str = field(repr=False)
    login: tuple[str, str] | None = field(repr=False)
    api_key: str | None = field(repr=False)

    @classmethod
    def parse(cls, text: str, api_key: str | None) -> Self:
        """`text` may lack its scheme, and may end in /v1. Raises `InvalidRequest`."""
        # It is not quoted: in a malformed URL there is no telling which part is a password.
        refusal = InvalidRequest("upstream must be a URL such as http://127.0.0.1:8080", "upstream")
        try:
            url = httpx.URL(text if "://" in text else f"http://{text}")
        except (httpx.InvalidURL, UnicodeError):
            raise refusal from None
        if (
            url.scheme not in ("http", "https")
            or not url.raw_host
            or "@" in url.path + url.fragment
        ):
            raise refusal
        if url.port is not None and not 0 < url.port < 2**16:
            raise refusal
        login = (url.username, url.password) if url.userinfo else None
        if login and api_key:
            raise InvalidRequest(
                "upstream takes a password in its URL or a key, not both", "upstream"
            )
        bare = url.copy_with(userinfo=b"", query=None, fragment=None)
        return cls(str(bare).rstrip("/").removesuffix("/v1"), url.query.decode(), login, api_key)

    def url(self, path: str) -> str:
        return f"{self.root}{path}?{self.query}".removesuffix("?")
