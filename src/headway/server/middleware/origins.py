"""Decides which web pages may call the server from a browser."""

import re
from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headway.protocols.openai.errors import ErrorReply
from headway.server.replies import error_response
from headway.server.sites import AllowedSites, host_name
from headway.server.transport.listener import Listener

_LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")
"""No web site can own one of these names."""
_ADDRESS = re.compile(r"\d+(\.\d+){3}|\[[\da-f:.]+\]")
_BROWSER_HEADERS = (b"origin", b"sec-fetch-site")
_NAME_THE_ORIGIN = "; name the origin in --allowed-origins, or in serve.run's allowed_origins"
_EXPOSED = ("Retry-After", "Server-Timing", "X-Best-Priority", "X-Request-Id", "X-Truncated-Inputs")


class CheckSites:
    """Refuses cross-site requests to a keyless server on loopback, and unlisted host names.

    A browser sends another site's simple requests without a preflight, so `Origin` is checked. With
    DNS rebinding, that site counts as the server's own origin, so `Host` is checked too.
    """

    def __init__(
        self, app: ASGIApp, listener: Listener, sites: AllowedSites, *, has_keys: bool
    ) -> None:
        self._inner = app
        self._own_name = listener.host.lower()
        self._is_loopback = listener.is_loopback
        self._has_keys = has_keys
        self.sites = AllowedSites()
        self.allow(sites)

    def allow(self, given: AllowedSites) -> None:
        """Replaces the lists that are set in `given`, and keeps the others."""
        changes = {name: value for name, value in vars(given).items() if value is not None}
        sites = self.sites = replace(self.sites, **changes)
        self._app = AllowOrigins(self._inner, sites.origins) if sites.origins else self._inner
        self._is_enabled = bool(sites.hosts) or (self._is_loopback and not self._has_keys)
        self._hosts = (*_LOCAL_NAMES, self._own_name, *(sites.hosts or ()))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if (self._is_enabled and (refusal := self._refusal(scope))) or (
            scope["type"] == "websocket" and (refusal := self._socket_refusal(scope))
        ):
            app = error_response(scope, refusal)
        await app(scope, receive, send)

    def _refusal(self, scope: Scope) -> ErrorReply | None:
        is_browser = False
        for name, value in scope.get("headers", ()):
            if name == b"host" and (foreign := _foreign_host(value, self._hosts)):
                message = f"this server does not answer to the host name {foreign!r:.100}"
                advice = "; name it in --allowed-hosts, or in serve.run's allowed_hosts"
                return ErrorReply(403, message + advice, code="host_not_allowed")
            is_browser |= name in _BROWSER_HEADERS
        if is_browser and not self._has_keys and (page := self._foreign_page(Headers(scope=scope))):
            message = f"this server has no key, so pages from {page!r:.100} may not call it"
            return ErrorReply(403, message + _NAME_THE_ORIGIN, code="origin_not_allowed")
        return None

    def _socket_refusal(self, scope: Scope) -> ErrorReply | None:
        """CORS does not cover WebSockets, so every server checks their origins itself."""
        headers = Headers(scope=scope)
        if "origin" in headers and (page := self._foreign_page(headers)):
            message = f"pages from {page!r:.100} may not open a WebSocket here"
            return ErrorReply(403, message + _NAME_THE_ORIGIN, code="origin_not_allowed")
        return None

    def _foreign_page(self, headers: Headers) -> str | None:
        """The origin of the page that made the request, or None if that page is allowed."""
        if headers.get("sec-fetch-site") in ("same-origin", "none"):  # no page can forge these
            return None
        if (origin := headers.get("origin")) is None:
            if headers.get("sec-fetch-dest") == "document":  # the user has followed a link
                return None
            origin = "/".join(headers.get("referer", "").split("/")[:3])  # for an image or a script
        origin, listed = origin.lower() or "null", self.sites.origins or ()
        if "*" in listed or origin in listed:
            return None
        authority, host = origin.partition("://")[2], headers.get("host", "").lower()
        name = host_name(authority)
        # A proxy may replace Host, or drop its port.
        is_proxied = name in (self.sites.hosts or ()) and not host.startswith(f"{name}:")
        return None if authority and (authority == host or is_proxied) else origin


@lru_cache(maxsize=16)
def _foreign_host(header: bytes, allowed: tuple[str, ...]) -> str | None:
    """The name in `Host`, or None if it is allowed. IP addresses are: they cannot be rebound."""
    name = host_name(header.decode("latin-1").lower())
    is_allowed = _ADDRESS.fullmatch(name) or any(fnmatchcase(name, each) for each in allowed)
    return None if is_allowed else name


class AllowOrigins(CORSMiddleware):
    """CORS. It sits in front of `RequireKey`, since a browser sends no key with a preflight.

    A user's app may have its own CORS rules: it gets the preflights of unlisted origins, and the
    CORS headers that it sets are kept.
    """

    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        super().__init__(
            app,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],  # the official clients add many of their own
            allow_credentials="*" not in origins,
            expose_headers=_EXPOSED,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_preflight = scope.get("method") == "OPTIONS"
        if is_preflight and not self.is_allowed_origin(Headers(scope=scope).get("origin", "")):
            await self.app(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)

    async def send(self, message: Message, send: Send, request_headers: Headers) -> None:
        if "access-control-allow-origin" in Headers(raw=list(message.get("headers", ()))):
            await send(message)
        else:
            await super().send(message, send, request_headers)
