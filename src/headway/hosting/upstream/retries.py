"""Sends a request again when the upstream engine was busy, or failed for a moment."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from headway.exceptions import DeploymentUnavailableError, HeadwayError, Overloaded, UpstreamError

T = TypeVar("T")

PAUSES = (0.25, 0.5, 1.0)
"""The most seconds before each further try, unless the upstream asks for another pause."""
LONGEST_PAUSE = 10
_FULL = (429, 503)
_ABSENT = (502, 503, 504)


async def retrying(attempt: Callable[[], Awaitable[T]], when_full: Callable[[], None]) -> T:
    """Raises `Overloaded` or `DeploymentUnavailableError` if waiting longer could still help."""
    pauses = iter(PAUSES)
    while True:
        try:
            return await attempt()
        except UpstreamError as error:
            if error.status in _FULL:
                when_full()
            is_passing = error.status == 429 or error.status >= 500
            if not is_passing or (pause := next(pauses, None)) is None:
                raise _final(error) from None
            asked = error.retry_after
        # At random, so that requests that were refused together do not return together.
        pause *= random.uniform(0.5, 1)
        await asyncio.sleep(pause if asked is None else min(asked, LONGEST_PAUSE))


def _final(error: UpstreamError) -> HeadwayError:
    if error.status == 429:
        return Overloaded(f"the upstream is overloaded: {error}")
    if error.status in _ABSENT:
        return DeploymentUnavailableError(f"the upstream is unavailable: {error}")
    return error
