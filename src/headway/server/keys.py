"""Guards an application with an API key."""

from secrets import compare_digest

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from headway.protocols.openai.errors import ErrorReply
from headway.server.errors import error_response

_REFUSAL = ErrorReply(
    401,
    "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'",
    code="invalid_api_key",
)


class RequireKey:
    """Sits in front of the router, so that no route can be left unguarded by mistake.

    Only /health is open, because load balancers probe it without a key.
    """

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health" or self._has_key(scope):
            await self._app(scope, receive, send)
        else:
            response = error_response(scope, _REFUSAL, {"WWW-Authenticate": "Bearer"})
            await response(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        return any(key and compare_digest(key.encode("latin-1"), self._key) for key in keys)
