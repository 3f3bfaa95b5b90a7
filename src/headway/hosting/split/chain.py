"""Keeps one replica of each stage attached to a scheduler, and linked to the next."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from headway.deployments.context import get_replica_context
from headway.deployments.directory import Directory
from headway.deployments.specs import Key
from headway.exceptions import HeadwayError
from headway.hosting.split.messages import Welcome, call
from headway.llm.stage import Outcome
from headway.runtime.refs import ObjectRef, ObjectRefGenerator

logger = logging.getLogger("headway.serve")

RETRY_SECONDS = 0.05


class Link(NamedTuple):
    actor: ObjectRef
    welcome: Welcome
    reader: asyncio.Task[None]


class Chain:
    """It runs on the event loop. Other threads may read its fields."""

    def __init__(
        self, directory: Directory, stages: Sequence[Key], notify: Callable[[Outcome | None], None]
    ) -> None:
        """`notify` gets each step that ends, and None after each repair."""
        self.owner = get_replica_context().serial
        self.links: dict[Key, Link] = {}
        self.breaks = 1
        """How often it has broken. It starts so."""
        self.broken_at = time.monotonic()
        self.mended: tuple[int, list[Link]] = 0, []
        """Which break was mended last, and the stages then, in order."""
        self.min_pages = 0
        """A replacement must have this many."""
        self._directory = directory
        self._stages = stages
        self._notify = notify
        self._broken = asyncio.Event()
        self._keeper = asyncio.create_task(self._keep_whole())

    def note_break(self) -> None:
        if self.mended[0] == self.breaks:
            self.broken_at = time.monotonic()
        self.breaks += 1
        self._broken.set()

    def missing(self) -> list[range]:
        targets = self._directory.table.targets
        found = [targets.get(key) for key in self._stages if key not in self.links]
        return [target.stage.layers for target in found if target and target.stage]

    @property
    def is_in_service(self) -> bool:
        target = self._directory.table.targets.get(self._stages[0])
        return bool(target and target.in_service)

    async def _keep_whole(self) -> None:
        while True:
            self._broken.clear()
            breaks = self.breaks
            with suppress(HeadwayError):
                links = [await self._attached(key) for key in self._stages]
                for link, following in pairwise(links):
                    await call(link.actor, "link", self.owner, [following.actor])
                self.mended = breaks, links
                self._notify(None)
                await self._broken.wait()
                continue
            await asyncio.sleep(RETRY_SECONDS)

    async def _attached(self, key: Key) -> Link:
        """Schedulers take their stages in order, so that two cannot each hold half of a set."""
        while key not in self.links:
            target, is_taken = self._directory.table.targets.get(key), False
            for actor in target.replicas.values() if target else ():
                with suppress(HeadwayError):  # it has died, and the table is behind
                    is_taken |= not await self._attach(key, actor)
                if key in self.links:
                    return self.links[key]
            if is_taken and self.mended[0]:
                logger.warning("A stage has been lost; another pipeline takes over the requests")
                os._exit(1)
            await asyncio.sleep(RETRY_SECONDS)
        return self.links[key]

    async def _attach(self, key: Key, actor: ObjectRef) -> bool:
        """Returns False if the replica is another scheduler's."""
        reports = call(actor, "attach", self.owner, self._directory.table.living, streams=True)
        if (first := await anext(reports, None)) is None:
            return False
        welcome = await first
        if welcome.capacity.num_pages >= self.min_pages:
            self.links[key] = Link(actor, welcome, asyncio.create_task(self._read(key, reports)))
        else:
            self._directory.backend.cancel(reports, force=False, recursive=False)
        return True

    async def _read(self, key: Key, reports: ObjectRefGenerator) -> None:
        with suppress(HeadwayError):
            async for each in reports:
                if (outcome := await each) is None:
                    self.note_break()
                elif self.mended[0] == self.breaks:  # or it may have met a stage with no state
                    self._notify(outcome)
        del self.links[key]
        self.note_break()
