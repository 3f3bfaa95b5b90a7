"""Keeps a router's knowledge of its replicas' multiplexed models up to date."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

from headway.deployments.control.system_actors import call_control, when_answered
from headway.exceptions import RayError
from headway.runtime.refs import ObjectRef
from headway.scheduling.routing.affinity import ModelIndex


class ModelHolder(Protocol):
    async def poll_models(self, known: frozenset[str] | None) -> frozenset[str]:
        """A long poll for the ids of a replica's models."""


class ModelWatch:
    """Long-polls each replica until it dies. Hold the loop's lock."""

    def __init__(self, index: ModelIndex[int], changed: Callable[[], None]) -> None:
        self._index = index
        self._changed = changed
        self._followed: set[int] = set()

    def follow(self, replicas: Mapping[int, ObjectRef]) -> None:
        for id in replicas.keys() - self._followed:
            self._followed.add(id)
            self._poll(id, replicas[id], None)

    def _poll(self, id: int, actor: ObjectRef, known: frozenset[str] | None) -> None:
        poll = call_control(actor, ModelHolder.poll_models, known)
        when_answered(poll, partial(self._received, id, actor))

    def _received(self, id: int, actor: ObjectRef, answer: ObjectRef) -> None:
        try:
            models = answer._result()
        except RayError:
            self._followed.remove(id)
            self._index.forget(id)
            return
        self._index.report(id, frozenset(map(hash, models)))
        self._poll(id, actor, models)
        self._changed()
