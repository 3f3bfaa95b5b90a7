"""Lets the web pages of some origins call the server from a browser."""

from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class AllowOrigins(CORSMiddleware):
    """Sits in front of the key's guard, since a browser sends no key with a preflight.

    A user's app may have rules of its own: it is asked about other origins, and its answers stand.
    """

    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        super().__init__(
            app,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],  # the official clients add many of their own
            allow_credentials="*" not in origins,
            expose_headers=[
                "Retry-After",
                "Server-Timing",
                "X-Best-Priority",
                "X-Request-Id",
                "X-Truncated-Inputs",
            ],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asks = scope.get("method") == "OPTIONS"
        if asks and not self.is_allowed_origin(Headers(scope=scope).get("origin", "")):
            await self.app(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)

    async def send(self, message: Message, send: Send, request_headers: Headers) -> None:
        if "access-control-allow-origin" in Headers(raw=list(message.get("headers", ()))):
            await send(message)
        else:
            await super().send(message, send, request_headers)
