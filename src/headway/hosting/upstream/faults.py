"""Tells an upstream engine's errors that any request would get from those of one request.

A job fails a line for the second kind only. Engines share no code for "the model is reloading".
"""

import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pydantic_core import to_json

from headway.exceptions import DeploymentUnavailableError, UpstreamError
from headway.hosting.upstream.client import UpstreamClient
from headway.hosting.upstream.replies import read_reply
from headway.protocols.openai.errors import UpstreamNotReady
from headway.protocols.routes import PROBES, ROUTES

T = TypeVar("T")

_OF_THE_ENGINE = {401, 402, 403, 407, 408, *range(505, 600)}
"""Headway's key or account, or a proxy on the way."""
_NO_ROUTE = (404, 405)
_NO_MODEL = re.compile(
    r"(the )?model (\S+ )?(is |was )?(not (found|loaded)|does not exist|(still |re)?loading)"
    r"|no models? (is |are )?loaded|loading model|failed to load model",
    re.IGNORECASE,
)
"""Matched at a message's start only, since the rest may quote the request."""


class Faults:
    def __init__(self, client: UpstreamClient) -> None:
        self._client = client
        self._known_routes = {"chat", "completions"}  # and those that have answered

    def sorting(
        self, send: Callable[[], Awaitable[T]], method: str, model: str, *, probes: bool
    ) -> Callable[[], Awaitable[T]]:
        """Wraps one request's `send`, so that it raises the engine's errors as `UpstreamNotReady`.

        A 500 can mean a crashed model or an odd prompt, which only a probe can tell apart.
        """
        probe_failed = False

        async def attempt() -> T:
            nonlocal probe_failed
            try:
                answer = await send()
            except UpstreamError as error:
                is_the_engines = await self._is_the_engines(error, method, model)
                if probes and error.status == 500 and not is_the_engines:
                    # The probe before this try counts too: the engine may have recovered since.
                    before, probe_failed = probe_failed, await self._fails_probe(method, model)
                    is_the_engines = before or probe_failed
                if not is_the_engines:
                    raise
                not_ready = UpstreamNotReady(str(error), error.status, error.field, error.code)
                not_ready.retry_after = error.retry_after
                raise not_ready from None
            self._known_routes.add(method)
            return answer

        return attempt

    async def _is_the_engines(self, error: UpstreamError, method: str, model: str) -> bool:
        if error.status in _OF_THE_ENGINE or error.code == "model_not_found":
            return True
        if _NO_MODEL.match(str(error)):
            return True
        if error.status not in _NO_ROUTE or error.field not in (None, "model"):
            return False
        # An engine that lists the model, and has never answered on this route, lacks the route.
        return method in self._known_routes or not await self._lists(model)

    async def _fails_probe(self, method: str, model: str) -> bool:
        try:
            if probe := PROBES.get(method):
                body = to_json(probe | {"model": model})
                read_reply(await self._client.post(ROUTES[method].path, body))
        except UpstreamError as error:
            return error.status >= 500 or await self._is_the_engines(error, method, model)
        return False

    async def _lists(self, model: str) -> bool:
        try:
            return model in await self._client.models()
        except DeploymentUnavailableError:
            return False
