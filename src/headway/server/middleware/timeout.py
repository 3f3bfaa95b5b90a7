"""A port's `request_timeout_s`."""

from dataclasses import dataclass

from starlette.types import ASGIApp, Receive, Scope, Send

_HEADER = b"x-timeout"


@dataclass
class DefaultTimeout:
    """Gives `X-Timeout` to each request that lacks it, so that all of its work has the deadline."""

    app: ASGIApp
    seconds: float

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and all(name != _HEADER for name, _ in scope["headers"]):
            scope["headers"] = [*scope["headers"], (_HEADER, str(self.seconds).encode())]
        await self.app(scope, receive, send)


def with_timeout(app: ASGIApp, seconds: float | None) -> ASGIApp:
    return DefaultTimeout(app, seconds) if seconds else app
