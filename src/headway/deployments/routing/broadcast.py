"""One call to every replica of a deployment."""

import sys
from collections.abc import Sequence
from typing import Any

from headway.exceptions import GetTimeoutError
from headway.runtime import api
from headway.runtime.refs import ObjectRef
from headway.validation.values import SECONDS


class DeploymentBroadcastResponse:
    """With `return_exceptions`, a replica's error takes its result's place and is not raised.

    After `timeout_s`, both methods raise `TimeoutError`, and the calls go on.
    """

    def __init__(self, refs: Sequence[ObjectRef]) -> None:
        self._refs = list(refs)

    def results(
        self, *, timeout_s: float | None = None, return_exceptions: bool = False
    ) -> list[Any]:
        _check(timeout_s)
        if not return_exceptions:
            return list(api.get(self._refs, timeout=timeout_s))
        _, late = api.wait(self._refs, num_returns=len(self._refs), timeout=timeout_s)
        if late:
            raise GetTimeoutError(f"{len(late)} replicas did not answer in {timeout_s} s")
        return list(map(_result_or_error, self._refs))

    async def results_async(
        self, *, timeout_s: float | None = None, return_exceptions: bool = False
    ) -> list[Any]:
        _check(timeout_s)
        asyncio = sys.modules["asyncio"]  # slow to import, and an awaiting caller has imported it
        async with asyncio.timeout(timeout_s):
            return list(await asyncio.gather(*self._refs, return_exceptions=return_exceptions))


def _check(timeout_s: float | None) -> None:
    if timeout_s is not None:
        SECONDS.check("timeout_s", timeout_s)


def _result_or_error(ref: ObjectRef) -> Any:
    try:
        return api.get(ref)
    except Exception as error:
        return error
