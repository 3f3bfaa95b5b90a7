"""Ray's refs for values that Ray does not know of yet, such as those of held tasks."""

import asyncio
from collections import defaultdict
from typing import Any

import ray

from headway.runtime.rpc.links import Message
from headway.runtime.rpc.serialization import Value

NAMESPACE = "headway"
ON_HEAD = {"node:__internal_head__": 0.0001}
EARLY_SECONDS = 60
"""How long the board keeps a request for a promise that it has not heard of."""


class PromiseActor:
    """The call to `promise` is the ref. Its maker owns that, so borrowers hear of its death."""

    def __init__(self) -> None:
        self._values = defaultdict[int, asyncio.Future[Value]](asyncio.Future)
        self._requests: dict[int, asyncio.Queue[Message | None]] = {}

    async def promise(self, id: int) -> Value:
        requests = self._requests.setdefault(id, asyncio.Queue())
        try:
            return await self._values[id]
        finally:
            del self._values[id], self._requests[id]
            requests.put_nowait(None)

    async def keep(self, id: int, value: Value) -> None:
        if not self._values[id].done():
            self._values[id].set_result(value)

    async def ask(self, id: int, request: Message) -> None:
        """A borrower's word to the maker: to cancel the work, or to donate to it."""
        self._requests_for(id).put_nowait(request)

    async def listen(self, id: int) -> Message | None:
        return await self._requests_for(id).get()

    def _requests_for(self, id: int) -> asyncio.Queue[Message | None]:
        if id not in self._requests:  # the call is too late, or has overtaken `promise`
            self._requests[id] = asyncio.Queue()
            asyncio.get_running_loop().call_later(EARLY_SECONDS, self._forget_unpromised, id)
        return self._requests[id]

    def _forget_unpromised(self, id: int) -> None:
        if id not in self._values and (requests := self._requests.pop(id, None)):
            requests.put_nowait(None)


def find_board() -> Any:
    return system_actor(PromiseActor, "promises")


def system_actor(cls: type, name: str) -> Any:
    """One for the cluster, started when first needed."""
    actor: Any = ray.remote(cls)
    return actor.options(
        name=name,
        namespace=NAMESPACE,
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        resources=ON_HEAD,
        max_concurrency=10**6,
        max_restarts=-1,
        scheduling_strategy="DEFAULT",
        enable_task_events=False,
    ).remote()
