"""Handles an upstream engine's errors: which to retry, and which are no fault of the request.

A job fails a line only for the request's own errors. Engines share no error code for "the model is
reloading", so that takes a message, a listing or a probe to tell.
"""

import asyncio
import random
import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pydantic_core import to_json

from headway.exceptions import (
    ContextLengthExceeded,
    DeploymentUnavailableError,
    HeadwayError,
    Overloaded,
    UpstreamError,
)
from headway.hosting.upstream.client import UpstreamClient
from headway.hosting.upstream.replies import read_reply
from headway.protocols.openai.errors import CONTEXT_LENGTH_EXCEEDED, UpstreamNotReady
from headway.protocols.routes import PROBES, ROUTES

T = TypeVar("T")

BACKOFF_SECONDS = (0.25, 0.5, 1.0)
"""The longest pause before each retry, unless the upstream sends `Retry-After`."""
MAX_RETRY_AFTER_SECONDS = 10
_OVERLOADED = (429, 503)
_UNAVAILABLE = (502, 503, 504)
_ENGINE_ERRORS = {401, 402, 403, 407, 408, *range(505, 600)}
"""Statuses that concern Headway's key or account, or a proxy on the way."""
_NO_ROUTE = (404, 405)
_NO_MODEL = re.compile(
    r"(the )?model (\S+ )?(is |was )?(not (found|loaded)|does not exist|(still |re)?loading)"
    r"|no models? (is |are )?loaded|loading model|failed to load model",
    re.IGNORECASE,
)
"""Matched at a message's start only, since the rest may quote the request."""
_PROMPT_TOKENS = re.compile(
    r"(?:request \(|input \(|prompt \(length |too long: |resulted in |has |least )(\d{1,9})\b"
)
_CONTEXT_TOKENS = re.compile(r"(?:size \(|length \(|length (?:is|of) |tokens > )(\d{1,9})\b")


async def retrying(attempt: Callable[[], Awaitable[T]], on_overload: Callable[[], None]) -> T:
    """Raises `Overloaded` or `DeploymentUnavailableError` if waiting longer could still help."""
    pauses = iter(BACKOFF_SECONDS)
    while True:
        try:
            return await attempt()
        except UpstreamError as error:
            if error.status in _OVERLOADED:
                on_overload()
            is_transient = error.status == 429 or error.status >= 500
            if not is_transient or (pause := next(pauses, None)) is None:
                raise _final_error(error) from None
            retry_after = error.retry_after
        # Jitter, so that requests that were refused together do not return together.
        pause *= random.uniform(0.5, 1)
        await asyncio.sleep(
            pause if retry_after is None else min(retry_after, MAX_RETRY_AFTER_SECONDS)
        )


def _final_error(error: UpstreamError) -> HeadwayError:
    if error.status == 429:
        return Overloaded(f"the upstream is overloaded: {error}")
    if error.status in _UNAVAILABLE:
        return DeploymentUnavailableError(f"the upstream is unavailable: {error}")
    return _too_long(error) if error.code == CONTEXT_LENGTH_EXCEEDED else error


def _too_long(error: UpstreamError) -> ContextLengthExceeded:
    """With the sizes that the engine's message has, from which an agent reads how much to drop."""
    message = str(error)
    prompt, context = _PROMPT_TOKENS.search(message), _CONTEXT_TOKENS.search(message)
    if prompt and context and int(prompt[1]) >= int(context[1]):
        return ContextLengthExceeded(message, error.field, int(prompt[1]), int(context[1]))
    return ContextLengthExceeded(message.removeprefix("prompt is too long: "), error.field)


class ErrorClassifier:
    """Tells the errors that any request would get from those that one request has caused."""

    def __init__(self, client: UpstreamClient) -> None:
        self._client = client
        self._answered: set[tuple[str, str]] = set()  # a method and a model

    def wrap(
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
                is_engine_error = await self._is_engine_error(error, method, model)
                if probes and error.status == 500 and not is_engine_error:
                    # The probe before this try counts too: the engine may have recovered since.
                    before, probe_failed = probe_failed, await self._fails_probe(method, model)
                    is_engine_error = before or probe_failed
                if not is_engine_error:
                    raise
                not_ready = UpstreamNotReady(str(error), error.status, error.field, error.code)
                not_ready.retry_after = error.retry_after
                raise not_ready from None
            self._answered.add((method, model))
            return answer

        return attempt

    def lacks_route(self, error: UpstreamError, method: str, model: str) -> bool:
        """Whether an error that a wrapped `send` raised means that the engine has no such route."""
        if isinstance(error, UpstreamNotReady) or self._has_route(method, model):
            return False
        return error.status in (*_NO_ROUTE, 501) and error.field is None

    def _has_route(self, method: str, model: str) -> bool:
        return method in ("chat", "completions") or (method, model) in self._answered

    async def _is_engine_error(self, error: UpstreamError, method: str, model: str) -> bool:
        if error.status in _ENGINE_ERRORS or error.code == "model_not_found":
            return True
        if _NO_MODEL.match(str(error)):
            return True
        if error.status not in _NO_ROUTE or error.field not in (None, "model"):
            return False
        # An engine that lists the model, and has never answered on this route, lacks the route.
        return self._has_route(method, model) or not await self._lists(model)

    async def _fails_probe(self, method: str, model: str) -> bool:
        try:
            if probe := PROBES.get(method):
                body = to_json(probe | {"model": model})
                read_reply(await self._client.post(ROUTES[method].path, body))
        except UpstreamError as error:
            return error.status >= 500 or await self._is_engine_error(error, method, model)
        return False

    async def _lists(self, model: str) -> bool:
        try:
            return model in await self._client.models()
        except DeploymentUnavailableError:
            return False
