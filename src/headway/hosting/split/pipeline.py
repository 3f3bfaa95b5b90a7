"""An engine's `Pipeline` over stages in other processes."""

import asyncio
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count, pairwise
from typing import NamedTuple, NoReturn, cast

import numpy as np

from headway.deployments.control.system_actors import when_answered
from headway.deployments.replica.context import ThisProcess
from headway.deployments.routing.table_cache import RoutingTableCache
from headway.deployments.specs import DeploymentKey, DeploymentTarget
from headway.engine.pipeline import StepInput, StepOutput
from headway.exceptions import DeploymentUnavailableError, HeadwayError
from headway.hosting.split.messages import StageInfo, StageInput, StreamLost
from headway.runtime.api.duplex import DuplexStream
from headway.runtime.backend import Arguments
from headway.runtime.options import MethodOptions
from headway.runtime.refs import ObjectRef
from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.steps import ActiveSteps
from headway.urgency import PriorityClass

logger = logging.getLogger("headway.serve")

RETRY_SECONDS = 0.05


class AttachedStage(NamedTuple):
    actor: ObjectRef
    duct: DuplexStream
    welcome: StageInfo


class StageChain:
    """It runs on the event loop. Other threads may read its fields."""

    def __init__(
        self,
        directory: RoutingTableCache,
        stages: Sequence[DeploymentKey],
        notify: Callable[[StepOutput | None], None],
    ) -> None:
        """`notify` gets each step that ends, and None after each repair, on any thread."""
        self._owner = ThisProcess.serial
        self.links: dict[DeploymentKey, AttachedStage] = {}
        self.breaks = 1
        """How often it has broken. It starts so."""
        self.broken_at = time.monotonic()
        self.mended: tuple[int, list[AttachedStage]] = 0, []
        """Which break was mended last, and the stages then, in order."""
        self.capacity: BackendCapacity | None = None
        """The scheduler's, once it has one. A replacement's pools must be at least as large."""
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

    async def _attached(self, key: DeploymentKey) -> AttachedStage:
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

    async def _attach(self, key: DeploymentKey, actor: ObjectRef) -> AttachedStage | None:
        """Returns None if the replica is another scheduler's."""
        living = self._directory.table.living
        duct = DuplexStream(actor, "attach", self._owner, living, receiver=self._receive)
        if (welcome := await duct.greeting()) is None:
            return None
        if self.capacity and not welcome.capacity.covers(self.capacity):
            _give_up("A stage's replacement has a smaller KV cache, so the model starts afresh")
        link = self.links[key] = AttachedStage(actor, duct, welcome)
        when_answered(duct.call, lambda _: self._break_soon(key))
        return link

    def _receive(self, message: StepOutput | StreamLost) -> None:
        if isinstance(message, StreamLost):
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


WAKE_SECONDS = 0.1
"""How often a waiting engine sees to its deadlines."""


class SplitPipeline:
    """Make it on the event loop. From `open` on, it is for the engine's thread."""

    is_remote = True

    def __init__(
        self, directory: RoutingTableCache, stages: Sequence[DeploymentKey], timeout: float
    ) -> None:
        self.pause_word = np.zeros(1, np.int32)  # no stage reads it: they go by the active_steps
        self._timeout = timeout
        self._outcomes = deque[StepOutput]()
        self._news = threading.Event()
        self._chain = StageChain(directory, stages, self._notify)
        self._known = 0  # the last break whose repair the engine has heard of
        self._links: list[AttachedStage] = []
        self._serials = count(1)
        self._announced: PriorityClass | None = None

    def open(self) -> None:
        """Waits for the stages: for as long as they take, if the model is starting with them."""
        while not self.lost_state():
            if self._chain.is_in_service or any(each.problem for each in self._chain.missing()):
                self._check_patience()
            self._wait()
        self.capacity = BackendCapacity.of_stages([link.welcome.capacity for link in self._links])
        self._chain.capacity = self.capacity
        kinds = dict.fromkeys(link.welcome.description for link in self._links)
        self.description = f"{len(self._links)} stages, on {' and '.join(kinds)}"

    def lost_state(self) -> bool:
        mended, links = self._chain.mended
        if mended == self._known:
            return False
        self._known, self._links, self._announced = mended, links, None
        self.depth = len({link.welcome.device for link in links})
        return True

    def start(self, fresh: Sequence[StepInput], active_steps: ActiveSteps) -> None:
        """All stages hear at once when the best class changes, so that they pause or resume."""
        self._active_steps = active_steps
        if self._known != self._chain.breaks:
            return
        parcel = StageInput(next(self._serials), active_steps, [])
        is_news, self._announced = (
            active_steps.best_class != self._announced,
            active_steps.best_class,
        )
        first, *others = self._links
        if fresh or is_news:
            first.duct.post(parcel._replace(work=fresh))
        for link in others if is_news else ():
            link.duct.post(parcel)

    def run(self) -> list[StepOutput]:
        if self._active_steps.steps:
            self._check_patience()
            self._wait()
        outcomes = [self._outcomes.popleft() for _ in range(len(self._outcomes))]
        # Since a break, a step may have come through a stage that lacks its sequences' state.
        return outcomes if self._known == self._chain.breaks else []

    def wake(self) -> None:
        self._news.set()

    def _check_patience(self) -> None:
        chain = self._chain
        if self._known == chain.breaks or time.monotonic() - chain.broken_at < self._timeout:
            return
        if missing := chain.missing():
            ranges = [each.traits.plan.layers for each in missing]
            layers = " and ".join(f"{each[0]} to {each[-1]}" for each in ranges)
            cause = next(filter(None, (each.problem for each in missing)), None)
            raise DeploymentUnavailableError(
                f"the model's layers {layers} have had no stage for {self._timeout:g} s: "
                f"{cause or 'no node has room for them, or they are still loading; see /status'}"
            )

    def _wait(self) -> None:
        self._news.wait(WAKE_SECONDS)
        self._news.clear()

    def _notify(self, outcome: StepOutput | None) -> None:
        if outcome:
            self._outcomes.append(outcome)
        self._news.set()
