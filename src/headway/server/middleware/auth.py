"""Lets a request through only if its API key allows its path."""

from dataclasses import dataclass
from enum import Enum, auto
from math import inf

from starlette.types import ASGIApp, Receive, Scope, Send

from headway.protocols.openai.errors import ErrorReply
from headway.server.keys import PRINCIPAL_KEY, ApiKeys, Principal
from headway.server.replies import error_response
from headway.server.request import with_header

_NO_KEY = ErrorReply(
    401,
    "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'",
    code="invalid_api_key",
)
_NO_ADMIN = ErrorReply(
    403, "this route needs a key that has admin = true in the keys file", code="admin_key_required"
)
_OPEN_PATHS = ("/health", "/-/healthz", "/dashboard", "/dashboard/")


class Access(Enum):
    """What a path requires, on a server that has keys."""

    OPEN = auto()
    """Load balancers and browsers fetch these paths, and cannot send a key."""
    ADMIN = auto()
    """These paths describe every tenant's work."""
    ANY_KEY = auto()


def access_to(path: str) -> Access:
    """A path that is not `ANY_KEY` is the server's own, and never goes to a user's app."""
    path = path.removesuffix("\n")  # the router's patterns end in $, which overlooks one
    if path in _OPEN_PATHS or path.startswith("/dashboard/static/"):
        return Access.OPEN
    if path in ("/status", "/metrics", "/-/routes") or path.startswith("/dashboard/"):
        return Access.ADMIN
    return Access.ANY_KEY


@dataclass
class RequireKey:
    """Sits in front of the router, so that no route can be left unguarded by mistake."""

    app: ASGIApp
    keys: ApiKeys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] != "lifespan" and (access := access_to(scope["path"])) is not Access.OPEN:
            if (principal := self._take_key(scope)) is None:
                app = error_response(scope, _NO_KEY, {"WWW-Authenticate": "Bearer"})
            elif access is Access.ADMIN and not principal.admin:
                app = error_response(scope, _NO_ADMIN)
            else:
                scope[PRINCIPAL_KEY] = principal
                # A request that asks for more runs at the key's limit, so tell its client.
                if (limit := principal.best_priority) > -inf:
                    send = with_header(send, b"x-best-priority", lambda: f"{limit:.15g}")
        await app(scope, receive, send)

    def _take_key(self, scope: Scope) -> Principal | None:
        """Removes each header that holds a key, so that nothing further on can log or pass it."""
        principals, kept = {}, []
        for name, value in scope["headers"]:
            if (key := _key_in(name, value)) and (principal := self.keys.authenticate(key)):
                principals[name] = principal
            else:
                kept.append((name, value))
        scope["headers"] = kept
        return principals.get(b"authorization") or principals.get(b"x-api-key")


def _key_in(name: bytes, value: bytes) -> bytes | None:
    if name == b"authorization":
        scheme, _, key = value.partition(b" ")
        return key.strip() if scheme.lower() == b"bearer" else None
    return value.strip() if name == b"x-api-key" else None
