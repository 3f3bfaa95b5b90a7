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
from headway.device.lock import DeviceLock
from headway.engine.loading import load_stage
from headway.engine.options import EngineOptions
from headway.engine.pipeline import StepInput, StepOutput
from headway.exceptions import EngineError
from headway.hosting.process import bind_to_device, device_lock, freeze_heap
from headway.hosting.split.messages import StageInfo, StageInput, StageOutput, StreamLost
from headway.runtime.api.duplex import DuplexStream, accept
from headway.runtime.refs import ObjectRef
from headway.scheduling.tokens.split import StagePlan
from headway.scheduling.tokens.steps import NO_STEPS
from headway.urgency import PriorityClass

logger = logging.getLogger("headway.serve")


@dataclass(eq=False)
class _Attachment:
    """One scheduler's use of the stage."""

    owner: int
    """The serial number of the scheduler's replica."""
    report: Callable[[StageInfo | StageOutput], None] = field(init=False)
    latest: StageInput = field(default_factory=lambda: StageInput(0, NO_STEPS, []))
    """The newest active steps, with every step that the stage's thread has not taken yet."""
    next_stage: DuplexStream | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class StageHost:
    """Runs some of a model's layers on a thread of its own, for one scheduler at a time."""

    def __init__(self, source: str | Path, plan: StagePlan, settings: Mapping[str, Any]) -> None:
        options = EngineOptions(**{**settings, "kv_cache_memory": plan.kv_cache_memory})
        options = replace(options, device=bind_to_device(options.device))
        checkpoint = Checkpoint.open(source, plan.layers)
        self._stage = load_stage(checkpoint, options, partial(device_lock, options), plan.capacity)
        backend, lock = self._stage.backend, self._stage.turn
        assert isinstance(lock, DeviceLock)
        self._info = StageInfo(backend.capacity, backend.description, lock.device)
        self._attachment: _Attachment | None = None
        self._lock = threading.Lock()
        self._has_input = threading.Event()
        threading.Thread(target=self._serve, name="headway-stage", daemon=True).start()
        del checkpoint  # a stage has no use for its tokenizer
        freeze_heap()

    async def attach(self, owner: int, living: Set[int]) -> None:
        """Accepts a scheduler's stream and serves it. Returns at once if another has the stage.

        On a cluster, the controller knows that a scheduler has died long before that scheduler's
        call is cancelled. So the caller says which replicas it knows to be `living`.
        """
        if old := self._attachment:
            if old.owner != owner and (old.owner in living or old.owner > max(living)):
                return
            old.ended.set()
        attachment = self._attachment = _Attachment(owner)
        attachment.report = accept(partial(self._receive, attachment))
        attachment.report(self._info)
        try:
            await attachment.ended.wait()
        finally:
            attachment.ended.set()
            if self._attachment is attachment:
                self._attachment = None

    async def feed(self, owner: int) -> None:
        """Accepts the stream from the stage before."""
        attachment = self._attachment_of(owner)
        accept(partial(self._receive, attachment))(self._info)
        await attachment.ended.wait()

    async def link(self, owner: int, following: list[ObjectRef]) -> None:
        """Opens a stream to the next stage, whose ref is in a list so that it stays a ref."""
        attachment = self._attachment_of(owner)
        old, attachment.next_stage = attachment.next_stage, None
        if old:
            old.close()
        stream = DuplexStream(following[0], lambda _: None, StageHost.feed, owner)
        await stream.first_message()
        attachment.next_stage = stream

        def on_closed(_: object) -> None:
            if attachment.next_stage is stream:
                attachment.report(StreamLost())

        when_answered(stream.call, on_closed)

    def _attachment_of(self, owner: int) -> _Attachment:
        if not (self._attachment and self._attachment.owner == owner):
            raise EngineError("the stage has gone to another scheduler")
        return self._attachment

    def _receive(self, attachment: _Attachment, message: StageInput) -> None:
        turn = self._stage.turn
        with self._lock:
            newest = max(attachment.latest, message, key=lambda each: each.serial)
            attachment.latest = newest._replace(steps=[*attachment.latest.steps, *message.steps])
            turn.pause_word[0] = min(int(turn.pause_word[0]), newest.active_steps.best_class)
        turn.wake()
        self._has_input.set()

    def _serve(self) -> None:
        last = None
        try:
            while self._has_input.wait():
                self._has_input.clear()
                if (attachment := self._attachment) is not last:
                    last = attachment
                    self._stage.receive([], NO_STEPS)
                if attachment and self._advance(attachment):
                    self._has_input.set()
        except Exception:
            logger.exception("A stage failed")
            os._exit(1)

    def _advance(self, attachment: _Attachment) -> bool:
        """Returns whether there is more to run."""
        with self._lock:
            message, attachment.latest = attachment.latest, attachment.latest._replace(steps=[])
            self._stage.turn.pause_word[0] = PriorityClass.BULK
        self._stage.receive(message.steps, message.active_steps)
        ended = self._stage.advance()
        if isinstance(ended, StepInput) and (next_stage := attachment.next_stage):
            next_stage.post(attachment.latest._replace(steps=[ended]))
        elif isinstance(ended, StepOutput):
            attachment.report(ended)
        return self._stage.can_advance
