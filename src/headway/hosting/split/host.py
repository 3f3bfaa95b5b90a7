"""Inside a stage's replica: steps come from the stage before, and go to the one after."""

import asyncio
import gc
import logging
import os
import threading
from collections.abc import AsyncGenerator, Callable, Mapping, Set
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from headway.checkpoints import Checkpoint
from headway.deployments.seats import Seat
from headway.hosting.devices import occupy
from headway.hosting.split.messages import Parcel, Welcome, send
from headway.llm.loading import load_stage
from headway.llm.options import EngineOptions
from headway.llm.stage import Outcome, Work
from headway.runtime.refs import ObjectRef
from headway.runtime.session import current_backend
from headway.scheduling.roll import Roll
from headway.urgency import PriorityClass

logger = logging.getLogger("headway.serve")

Report = Welcome | Outcome | None
"""None says that a step could not be passed on."""


@dataclass(eq=False)
class _Tenure:
    """One scheduler's use of the stage."""

    latest: Parcel  # the newest roll, with all steps that have come and not been taken in
    report: Callable[[Report], object]  # for any thread
    following: ObjectRef | None = None


class StageHost:
    def __init__(self, source: str | Path, layers: range, settings: Mapping[str, Any]) -> None:
        """Loads the layers, which blocks."""
        options = EngineOptions(**settings)
        options = replace(options, device=occupy(options.device))
        starvation = options.starvation_seconds, options.starvation_share
        seat = Seat(current_backend().scratch, options.device, *starvation)
        self._stage = load_stage(Checkpoint.open(source, layers), options, seat)
        backend = self._stage.backend
        self._welcome = Welcome(backend.capacity, backend.description, seat.device)
        self._tenure: _Tenure | None = None
        self._lock = threading.Lock()
        self._news = threading.Event()
        threading.Thread(target=self._serve, name="headway-stage", daemon=True).start()
        gc.freeze()  # or a full collection would stall every stream to walk start-up's objects

    async def attach(self, owner: int, living: Set[int]) -> AsyncGenerator[Report, None]:
        """The stage is `owner`'s for as long as this runs. It ends at once if it is another's.

        On a cluster the controller knows of a death long before this call would be cancelled for
        it, so the caller tells which replicas it knows to be `living`.
        """
        holder = self._tenure.latest.owner if self._tenure else owner
        if holder != owner and (holder in living or holder > max(living)):
            return
        reports, events = asyncio.Queue[Report](), asyncio.get_running_loop()
        empty = Parcel(owner, 0, Roll(PriorityClass.BULK, {}), [])
        tenure = self._tenure = _Tenure(
            empty, lambda report: events.call_soon_threadsafe(reports.put_nowait, report)
        )
        try:
            yield self._welcome
            while True:
                yield await reports.get()
        finally:
            if self._tenure is tenure:
                self._tenure = None

    def link(self, owner: int, following: list[ObjectRef]) -> None:
        """Names the next stage. It is in a list, so that it stays a ref."""
        if self._tenure and self._tenure.latest.owner == owner:
            (self._tenure.following,) = following

    def take(self, parcel: Parcel) -> None:
        if not ((tenure := self._tenure) and tenure.latest.owner == parcel.owner):
            return
        turn = self._stage.turn
        with self._lock:
            newest = max(tenure.latest, parcel, key=lambda each: each.serial)
            tenure.latest = newest._replace(work=[*tenure.latest.work, *parcel.work])
            turn.pause_word[0] = min(int(turn.pause_word[0]), newest.roll.best_class)
        turn.nudge()
        self._news.set()

    def _serve(self) -> None:
        last = None
        try:
            while self._news.wait():
                self._news.clear()
                if (tenure := self._tenure) is not last:
                    last = tenure
                    self._stage.clear()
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
        ended = self._stage.advance(parcel.work, parcel.roll)
        if isinstance(ended, Work) and tenure.following:
            onward = tenure.latest._replace(work=[ended])
            send(tenure.following, onward, partial(tenure.report, None))
        elif isinstance(ended, Outcome):
            tenure.report(ended)
        return self._stage.can_advance(parcel.roll)
