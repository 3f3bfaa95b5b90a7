"""Keeps one replica of each stage attached to a scheduler, and linked to the next."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple, NoReturn, cast

from headway.deployments.control.system_actors import when_answered
from headway.deployments.replica.context import ThisProcess
from headway.deployments.routing.table_cache import RoutingTableCache
from headway.deployments.specs import DeploymentKey, DeploymentTarget
from headway.engine.stage import StepOutput
from headway.exceptions import HeadwayError
from headway.hosting.split.messages import Severed, Welcome
from headway.runtime.api.duplex import DuplexStream
from headway.runtime.backend import Arguments
from headway.runtime.options import MethodOptions
from headway.runtime.refs import ObjectRef

logger = logging.getLogger("headway.serve")

RETRY_SECONDS = 0.05


class Link(NamedTuple):
    actor: ObjectRef
    duct: DuplexStream
    welcome: Welcome


class Chain:
    """It runs on the event loop. Other threads may read its fields."""

    def __init__(
        self,
        directory: RoutingTableCache,
        stages: Sequence[DeploymentKey],
        notify: Callable[[StepOutput | None], None],
    ) -> None:
        """`notify` gets each step that ends, and None after each repair, on any thread."""
        self._owner = ThisProcess.serial
        self.links: dict[DeploymentKey, Link] = {}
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

    def missing(self) -> list[DeploymentTarget]:
        targets = self._directory.table.targets
        return [targets[key] for key in self._stages if key not in self.links and key in targets]

    @property
    def is_in_service(self) -> bool:
        target = self._directory.table.targets.get(self._stages[0])
        return bool(target and target.in_service)

    async def _keep_whole(self) -> None:
        try:
            while True:
                self._broken.clear()
                if await self._mend():
                    await self._broken.wait()
                else:
                    await asyncio.sleep(RETRY_SECONDS)
        except Exception:
            logger.exception("The model's stages could not be joined")
            os._exit(1)

    async def _mend(self) -> bool:
        breaks, backend = self.breaks, self._directory.backend
        try:
            links = [await self._attached(key) for key in self._stages]
            for link, following in pairwise(links):
                arguments: Arguments = (self._owner, [following.actor]), {}
                await cast(ObjectRef, backend.call(link.actor, "link", arguments, MethodOptions()))
        except HeadwayError:
            return False
        self.mended = breaks, links
        self._notify(None)
        return True

    async def _attached(self, key: DeploymentKey) -> Link:
        """Schedulers take their stages in order, so that two cannot each hold half of a set."""
        while key not in self.links:
            target, is_taken = self._directory.table.targets.get(key), False
            for actor in target.replicas.values() if target else ():
                with suppress(HeadwayError):  # it has died, and the table is behind
                    if link := await self._attach(key, actor):
                        return link
                    is_taken = True
            if is_taken and self.mended[0] and self.is_in_service:
                _give_up("A stage has been lost, so another pipeline takes over the requests")
            await asyncio.sleep(RETRY_SECONDS)
        return self.links[key]

    async def _attach(self, key: DeploymentKey, actor: ObjectRef) -> Link | None:
        """Returns None if the replica is another scheduler's."""
        living = self._directory.table.living
        duct = DuplexStream(actor, "attach", self._owner, living, receiver=self._receive)
        if (welcome := await duct.greeting()) is None:
            return None
        if welcome.capacity.num_pages < self.min_pages:
            _give_up("A stage's replacement has a smaller KV cache, so the model starts afresh")
        link = self.links[key] = Link(actor, duct, welcome)
        when_answered(duct.call, lambda _: self._break_soon(key))
        return link

    def _receive(self, message: StepOutput | Severed) -> None:
        if isinstance(message, Severed):
            self._break_soon(None)
        else:
            self._notify(message)

    def _break_soon(self, lost: DeploymentKey | None) -> None:
        self._keeper.get_loop().call_soon_threadsafe(self._break, lost)

    def _break(self, lost: DeploymentKey | None) -> None:
        if lost:
            del self.links[lost]
        if self.mended[0] == self.breaks:
            self.broken_at = time.monotonic()
        self.breaks += 1
        self._broken.set()


def _give_up(why: str) -> NoReturn:
    """The callers take their requests to another replica of the model."""
    logger.warning(why)
    os._exit(1)
