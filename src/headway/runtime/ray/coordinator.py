"""Answers a client's requests with Ray's calls. Each process has its own."""

import time
from functools import partial
from typing import Any

import ray

from headway.exceptions import ObjectLostError
from headway.runtime.core.objects import Ref
from headway.runtime.core.results import ACTOR_GONE
from headway.runtime.ray.errors import as_value
from headway.runtime.rpc.serialization import SerializedError

RETRY_SECONDS = 0.1
_LOST = SerializedError.of(
    ObjectLostError("the object belongs to a runtime that has been shut down")
)


class RayCoordinator:
    client: Any

    def on_locate(self, actor_id: int, stale: str | None) -> None:
        actor = self.client.objects.find(actor_id)
        if actor is None or actor.serialized_ref is None or actor.value is not None:
            self.client.calls.on_actor_dead(actor_id, (actor and actor.value) or ACTOR_GONE, None)
        else:
            self.client.watcher.watch(
                actor.serialized_ref.hello.remote(), partial(self._found, actor_id)
            )

    def on_fetch(self, id: int) -> None:
        if ref := self.client.objects.find(id):
            if ref.serialized_ref is None:
                self.client.objects.settle(ref, _LOST)
            else:
                self.client.store.fetch(ref)

    def on_donate(self, ids: list[int], priority: float) -> None:
        client = self.client
        _, elsewhere = client.dispatcher.scheduler.donate(ids, priority, time.monotonic())
        for id in elsewhere:
            if id in client.calls.unfinished:
                client.waits.on_donate(id, priority)
            else:
                self._ask_maker(client.objects.find(id), "donate", [id], priority)
        client.dispatcher.send_ready()

    def on_cancel(self, id: int, force: bool, recursive: bool) -> None:
        client = self.client
        if job := client.dispatcher.scheduler.producers.get(id):
            client.dispatcher.stop(job, force=force, recursive=recursive)
        elif not client.on_cancel_call(id, recursive):
            self._ask_maker(client.objects.find(id), "cancel", id, force, recursive)

    def on_release(self, *ids: int) -> None:
        """Forgets the channels of actors whose handles have gone."""
        for id in ids:
            if self.client.objects.find(id) is None:
                self.client.calls.on_actor_dead(id, ACTOR_GONE, None)

    def _ignore(self, *_: object) -> None:
        """Ray counts references and frees a blocked task's CPUs by itself."""

    on_export = on_hold = on_fulfil = on_blocked = on_unblocked = _ignore

    def _found(
        self, actor_id: int, answer: str | SerializedError, error: BaseException | None
    ) -> None:
        if isinstance(error, ray.exceptions.ActorUnavailableError):  # it is being restarted
            again = partial(self.on_locate, actor_id, None)
            self.client.loop.at(time.monotonic() + RETRY_SECONDS, again)
        elif error or isinstance(answer, SerializedError):
            self.client.calls.on_actor_dead(actor_id, as_value(error) if error else answer, None)
        else:
            self.client.calls.on_actor_at(actor_id, answer)

    def _ask_maker(self, ref: Ref | None, name: str, *arguments: Any) -> None:
        if ref and ref.value is None and ref.serialized_ref is not None:
            self.client.store.board.ask.remote(ref.id, (name, arguments))
