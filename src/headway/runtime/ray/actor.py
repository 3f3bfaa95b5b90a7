"""The Ray actor around a user's. Their code runs on other threads, so arrivals are always seen."""

import asyncio
import secrets
import threading
import time
from concurrent.futures import Future
from typing import Any

from headway.runtime.core.actor_host import host_actor
from headway.runtime.core.results import actor_died
from headway.runtime.ray.sealing import unseal
from headway.runtime.ray.workers import worker_client
from headway.runtime.rpc import serialization
from headway.runtime.rpc.links import handlers
from headway.runtime.rpc.messages import PackedUrgency
from headway.runtime.rpc.serialization import SerializedError, Value

GRACE_SECONDS = 10
"""How long its `__del__` may take, and how long callers can learn why its constructor failed."""


class Actor:
    def __init__(
        self,
        setup: bytes,
        name: str,
        arguments: Value,
        inputs: Value,
        urgency: PackedUrgency,
        max_concurrency: int | None,
    ) -> None:
        self._client = client = worker_client(setup)
        client.hosts_actor = True
        self._name = name
        self._incarnation = secrets.token_hex(8)
        self._constructed = Future[str | SerializedError]()
        self._constructed.set_running_or_notify_cancel()
        client.hub_handlers |= handlers(self)

        def live() -> None:
            refs = serialization.unpack(inputs)
            client.wait(refs, len(refs), None)
            ready = [ref.value for ref in refs]
            host_actor(client, name, arguments, ready, urgency, max_concurrency, client.starvation)

        threading.Thread(target=live, name="headway-actor", daemon=True).start()

    async def hello(self) -> str | SerializedError:
        """Which of the actor's lives this is, once it takes calls; or why it never will."""
        return await asyncio.wrap_future(self._constructed)

    async def exchange(self, sealed: Any) -> Any:
        """Gives a sealed `Answer`, or None if the caller must find the actor afresh."""
        incarnation, caller, number, messages = unseal(sealed)
        if incarnation != self._incarnation:
            return None
        return await self._client.transport.receive(caller, number, messages)

    def on_listening(self) -> None:
        self._constructed.set_result(self._incarnation)

    def on_not_constructed(self, failure: SerializedError) -> None:
        self._constructed.set_result(actor_died(self._name, failure.text()))
        self._client.loop.at(time.monotonic() + GRACE_SECONDS, self._client.kill_self)

    def __ray_shutdown__(self) -> None:
        if dismiss := self._client.handlers.get("dismiss"):
            with self._client.loop:
                dismiss()
            time.sleep(GRACE_SECONDS)  # the actor's own thread ends the process
