"""Inside a stage's replica: steps come from the stage before, and go to the one after."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from headway.checkpoints import Checkpoint
from headway.deployments.control.system_actors import when_answered
from headway.deployments.replica.context import timeline_tag
from headway.device.lock import DeviceLock
from headway.engine.loading import load_stage
from headway.engine.options import EngineOptions
from headway.engine.pipeline import StepInput, StepOutput
from headway.exceptions import EngineError
from headway.hosting.process import bind_to_device, settle_heap
from headway.hosting.split.messages import StageInfo, StageInput, StreamLost
from headway.runtime.api.duplex import DuplexStream, accept
from headway.runtime.refs import ObjectRef
from headway.runtime.session import current_backend
from headway.scheduling.tokens.steps import NO_STEPS
from headway.urgency import PriorityClass

logger = logging.getLogger("headway.serve")


@dataclass(eq=False)
class _Tenure:
    """One scheduler's use of the stage."""

    owner: int
    report: Callable[[object], None] = field(init=False)
    # The newest active_steps, with all steps that have come and not been taken in.
    latest: StageInput = field(default_factory=lambda: StageInput(0, NO_STEPS, []))
    onward: DuplexStream | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class StageHost:
    def __init__(self, source: str | Path, layers: range, settings: Mapping[str, Any]) -> None:
        """Loads the layers, which blocks."""
        options = EngineOptions(**settings)
        options = replace(options, device=bind_to_device(options.device))
        starvation = options.starvation_seconds, options.starvation_share
        scratch, checkpoint = current_backend().scratch, Checkpoint.open(source, layers)
        self._stage = load_stage(
            checkpoint, options, lambda on: DeviceLock(scratch, on, *starvation, tag=timeline_tag())
        )
        backend, seat = self._stage.backend, self._stage.turn
        assert isinstance(seat, DeviceLock)
        self._welcome = StageInfo(backend.capacity, backend.description, seat.device)
        self._tenure: _Tenure | None = None
        self._lock = threading.Lock()
        self._news = threading.Event()
        threading.Thread(target=self._serve, name="headway-stage", daemon=True).start()
        del checkpoint  # a stage has no use for its tokenizer
        settle_heap()

    async def attach(self, owner: int, living: Set[int]) -> None:
        """A duct from the scheduler that the stage then serves. It ends at once if that is another.

        On a cluster the controller knows of a death long before this call would be cancelled for
        it, so the caller tells which replicas it knows to be `living`.
        """
        if old := self._tenure:
            if old.owner != owner and (old.owner in living or old.owner > max(living)):
                return
            old.ended.set()
        tenure = self._tenure = _Tenure(owner)
        tenure.report = accept(partial(self._take, tenure))
        tenure.report(self._welcome)
        try:
            await tenure.ended.wait()
        finally:
            tenure.ended.set()
            if self._tenure is tenure:
                self._tenure = None

    async def feed(self, owner: int) -> None:
        """A duct from the stage before."""
        tenure = self._tenure_of(owner)
        accept(partial(self._take, tenure))(self._welcome)
        await tenure.ended.wait()

    async def link(self, owner: int, following: list[ObjectRef]) -> None:
        """Opens a duct to the next stage, which comes in a list so that it stays a ref."""
        tenure = self._tenure_of(owner)
        old, tenure.onward = tenure.onward, None
        if old:
            old.close()
        duct = DuplexStream(following[0], "feed", owner, receiver=lambda _: None)
        await duct.greeting()
        tenure.onward = duct
        when_answered(
            duct.call, lambda _: tenure.report(StreamLost()) if tenure.onward is duct else None
        )

    def _tenure_of(self, owner: int) -> _Tenure:
        if not (self._tenure and self._tenure.owner == owner):
            raise EngineError("the stage has gone to another scheduler")
        return self._tenure

    def _take(self, tenure: _Tenure, parcel: StageInput) -> None:
        turn = self._stage.turn
        with self._lock:
            newest = max(tenure.latest, parcel, key=lambda each: each.serial)
            tenure.latest = newest._replace(work=[*tenure.latest.work, *parcel.work])
            turn.pause_word[0] = min(int(turn.pause_word[0]), newest.active_steps.best_class)
        turn.wake()
        self._news.set()

    def _serve(self) -> None:
        last = None
        try:
            while self._news.wait():
                self._news.clear()
                if (tenure := self._tenure) is not last:
                    last = tenure
                    self._stage.take([], NO_STEPS)
                if tenure and self._advance(tenure):
                    self._news.set()
        except Exception:
            logger.exception("A stage failed")
            os._exit(1)

    def _advance(self, tenure: _Tenure) -> bool:
        """Returns whether there is more to run."""
        with self._lock:
            parcel, tenure.latest = tenure.latest, tenure.latest._replace(work=[])
            self._stage.turn.pause_word[0] = PriorityClass.BULK
        self._stage.take(parcel.work, parcel.active_steps)
        ended = self._stage.advance()
        if isinstance(ended, StepInput) and (onward := tenure.onward):
            onward.post(tenure.latest._replace(work=[ended]))
        elif isinstance(ended, StepOutput):
            tenure.report(ended)
        return self._stage.can_advance
