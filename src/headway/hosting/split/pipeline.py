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
from typing import Any, Concatenate, NamedTuple, NoReturn, ParamSpec, cast

from headway.deployments.control.system_actors import when_answered
from headway.deployments.replica.context import ThisProcess
from headway.deployments.routing.table_cache import RoutingTableCache
from headway.deployments.specs import DeploymentKey, DeploymentTarget
from headway.device.turn import Turn
from headway.engine.pipeline import StepInput, StepOutput
from headway.exceptions import DeploymentUnavailableError, HeadwayError
from headway.hosting.split.host import StageHost
from headway.hosting.split.messages import StageInfo, StageInput, StageOutput, StreamLost
from headway.runtime.api.duplex import DuplexStream
from headway.runtime.options import MethodOptions
from headway.runtime.refs import ObjectRef
from headway.runtime.session import current_backend
from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.steps import ActiveSteps
from headway.urgency import PriorityClass

P = ParamSpec("P")
logger = logging.getLogger("headway.serve")

RETRY_SECONDS = 0.05
WAKE_SECONDS = 0.1
"""How often a waiting engine checks its deadlines."""


class AttachedStage(NamedTuple):
    actor: ObjectRef
    stream: DuplexStream
    info: StageInfo


class StageChain:
    """Keeps one replica of each stage attached to this scheduler, and linked to the next.

    It runs on the event loop. Other threads may read its fields.
    """

    def __init__(
        self,
        table_cache: RoutingTableCache,
        keys: Sequence[DeploymentKey],
        notify: Callable[[StepOutput | None], None],
    ) -> None:
        """`notify` gets each step that ends, and None after each repair, on any thread."""
        self._owner = ThisProcess.serial
        self.attached: dict[DeploymentKey, AttachedStage] = {}
        self.breaks = 1
        """How many times a stage or a stream has been lost. The start counts as the first."""
        self.broken_at = time.monotonic()
        self.repaired: tuple[int, list[AttachedStage]] = 0, []
        """The value of `breaks` at the last repair, and the stages then, in order."""
        self.capacity: BackendCapacity | None = None
        """The scheduler's, once it has one. A replacement stage must not lower it."""
        self._table_cache = table_cache
        self._keys = keys
        self._notify = notify
        self._broken = asyncio.Event()
        self._task = asyncio.create_task(self._keep_connected())

    def missing(self) -> list[DeploymentTarget]:
        targets = self._table_cache.table.targets
        return [targets[key] for key in self._keys if key not in self.attached and key in targets]

    @property
    def is_in_service(self) -> bool:
        target = self._table_cache.table.targets.get(self._keys[0])
        return bool(target and target.in_service)

    async def _keep_connected(self) -> None:
        try:
            while True:
                self._broken.clear()
                if await self._repair():
                    await self._broken.wait()
                else:
                    await asyncio.sleep(RETRY_SECONDS)
        except Exception:
            logger.exception("The model's stages could not be joined")
            os._exit(1)

    async def _repair(self) -> bool:
        breaks = self.breaks
        try:
            stages = [await self._ensure_attached(key) for key in self._keys]
            for stage, following in pairwise(stages):
                await _call(stage.actor, StageHost.link, self._owner, [following.actor])
        except HeadwayError:
            return False
        self.repaired = breaks, stages
        self._notify(None)
        return True

    async def _ensure_attached(self, key: DeploymentKey) -> AttachedStage:
        """Schedulers take their stages in order, so that two cannot each hold half of a set."""
        while key not in self.attached:
            target, is_taken = self._table_cache.table.targets.get(key), False
            for actor in target.replicas.values() if target else ():
                with suppress(HeadwayError):  # the replica has died, and the table is behind
                    if stage := await self._attach(key, actor):
                        return stage
                    is_taken = True
            if is_taken and self.repaired[0] and self.is_in_service:
                _exit_replica("A stage has been lost, so another pipeline takes over the requests")
            await asyncio.sleep(RETRY_SECONDS)
        return self.attached[key]

    async def _attach(self, key: DeploymentKey, actor: ObjectRef) -> AttachedStage | None:
        """Returns None if the replica is another scheduler's."""
        living = self._table_cache.table.living
        stream = DuplexStream(actor, self._receive, StageHost.attach, self._owner, living)
        if (info := await stream.first_message()) is None:
            return None
        if (model := self.capacity) and BackendCapacity.of_stages([model, info.capacity]) != model:
            _exit_replica(
                "A stage's replacement has a smaller KV cache, so the model starts afresh"
            )
        stage = self.attached[key] = AttachedStage(actor, stream, info)
        when_answered(stream.call, lambda _: self._break_soon(key))
        return stage

    def _receive(self, message: StageOutput) -> None:
        if isinstance(message, StreamLost):
            self._break_soon(None)
        else:
            self._notify(message)

    def _break_soon(self, lost: DeploymentKey | None) -> None:
        self._task.get_loop().call_soon_threadsafe(self._break, lost)

    def _break(self, lost: DeploymentKey | None) -> None:
        if lost:
            del self.attached[lost]
        if self.repaired[0] == self.breaks:
            self.broken_at = time.monotonic()
        self.breaks += 1
        self._broken.set()


def _call(
    actor: ObjectRef, method: Callable[Concatenate[Any, P], Any], *args: P.args, **kwargs: P.kwargs
) -> ObjectRef:
    call = current_backend().call(actor, method.__name__, (args, kwargs), MethodOptions())
    return cast(ObjectRef, call)


def _exit_replica(why: str) -> NoReturn:
    """The callers take their requests to another replica of the model."""
    logger.warning(why)
    os._exit(1)


class SplitPipeline:
    """Create it on the event loop. From `open` on, only the engine's thread may use it."""

    is_remote = True

    def __init__(
        self,
        table_cache: RoutingTableCache,
        keys: Sequence[DeploymentKey],
        timeout: float,
        turn: Turn,
    ) -> None:
        """`turn` is for a draft model in this process. Stages pause by `ActiveSteps` instead."""
        self.pause_word = turn.pause_word
        self._turn = turn
        self._timeout = timeout
        self._outputs = deque[StepOutput]()
        self._woken = threading.Event()
        self._chain = StageChain(table_cache, keys, self._notify)
        self._known_breaks = 0  # as of the last repair that the engine has heard of
        self._stages: list[AttachedStage] = []
        self._serials = count(1)
        self._announced: PriorityClass | None = None

    def open(self) -> None:
        """Waits for the stages, with no timeout if they are starting along with the model."""
        while not self.poll_state_loss():
            if self._chain.is_in_service or any(each.problem for each in self._chain.missing()):
                self._check_timeout()
            self._wait()
        self.capacity = BackendCapacity.of_stages([stage.info.capacity for stage in self._stages])
        self._chain.capacity = self.capacity
        kinds = dict.fromkeys(stage.info.description for stage in self._stages)
        self.description = f"{len(self._stages)} stages, on {' and '.join(kinds)}"

    def poll_state_loss(self) -> bool:
        repaired, stages = self._chain.repaired
        if repaired == self._known_breaks:
            return False
        self._known_breaks, self._stages, self._announced = repaired, stages, None
        self.depth = len({stage.info.device for stage in stages})
        return True

    def start(self, new_steps: Sequence[StepInput], active_steps: ActiveSteps) -> None:
        """All stages hear at once when the best class changes, so that they pause or resume."""
        self._active_steps = active_steps
        if self._known_breaks != self._chain.breaks:
            return
        message = StageInput(next(self._serials), active_steps, [])
        is_new_class = active_steps.best_class != self._announced
        self._announced = active_steps.best_class
        first, *others = self._stages
        if new_steps or is_new_class:
            first.stream.post(message._replace(steps=new_steps))
        for stage in others if is_new_class else ():
            stage.stream.post(message)

    def run(self) -> list[StepOutput]:
        if self._active_steps.steps:
            self._check_timeout()
            self._wait()
        outputs = [self._outputs.popleft() for _ in range(len(self._outputs))]
        # Since a break, a step may have come through a stage that lacks its sequences' state.
        return outputs if self._known_breaks == self._chain.breaks else []

    def wake(self) -> None:
        self._turn.wake()
        self._woken.set()

    def _check_timeout(self) -> None:
        chain = self._chain
        if self._known_breaks == chain.breaks or time.monotonic() - chain.broken_at < self._timeout:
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
        self._woken.wait(WAKE_SECONDS)
        self._woken.clear()

    def _notify(self, output: StepOutput | None) -> None:
        if output:
            self._outputs.append(output)
        self._woken.set()
