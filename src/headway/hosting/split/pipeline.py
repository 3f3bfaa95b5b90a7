"""An engine's `Pipeline` over stages in other processes."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from headway.deployments.routing.table_cache import RoutingTableCache
from headway.deployments.specs import DeploymentKey
from headway.engine.stage import StepInput, StepOutput
from headway.exceptions import DeploymentUnavailableError
from headway.hosting.split.chain import Chain, Link
from headway.hosting.split.messages import Parcel
from headway.scheduling.tokens.active_steps import ActiveSteps
from headway.urgency import PriorityClass

WAKE_SECONDS = 0.1
"""How often a waiting engine sees to its deadlines."""


class SplitPipeline:
    """Make it on the event loop. From `open` on, it is for the engine's thread."""

    is_remote = True

    def __init__(
        self, directory: RoutingTableCache, stages: Sequence[DeploymentKey], timeout: float
    ) -> None:
        self.pause_word = np.zeros(1, np.int32)  # no stage reads it: they go by the roll
        self._timeout = timeout
        self._outcomes = deque[StepOutput]()
        self._news = threading.Event()
        self._chain = Chain(directory, stages, self._notify)
        self._known = 0  # the last break whose repair the engine has heard of
        self._links: list[Link] = []
        self._serials = count(1)
        self._announced: PriorityClass | None = None

    def open(self) -> None:
        """Waits for the stages: for as long as they take, if the model is starting with them."""
        while not self.lost_state():
            if self._chain.is_in_service or any(each.problem for each in self._chain.missing()):
                self._check_patience()
            self._wait()
        capacities = [link.welcome.capacity for link in self._links]
        self.capacity = replace(
            capacities[0],
            num_pages=min(each.num_pages for each in capacities),
            max_step_rows=min(each.max_step_rows for each in capacities),
            can_pause=all(each.can_pause for each in capacities),
        )
        self._chain.min_pages = self.capacity.num_pages
        kinds = dict.fromkeys(link.welcome.description for link in self._links)
        self.description = f"{len(self._links)} stages, on {' and '.join(kinds)}"

    def lost_state(self) -> bool:
        mended, links = self._chain.mended
        if mended == self._known:
            return False
        self._known, self._links, self._announced = mended, links, None
        self.depth = len({link.welcome.device for link in links})
        return True

    def start(self, fresh: Sequence[StepInput], roll: ActiveSteps) -> None:
        """All stages hear at once when the best class changes, so that they pause or resume."""
        self._roll = roll
        if self._known != self._chain.breaks:
            return
        parcel = Parcel(next(self._serials), roll, [])
        is_news, self._announced = roll.best_class != self._announced, roll.best_class
        first, *others = self._links
        if fresh or is_news:
            first.duct.post(parcel._replace(work=fresh))
        for link in others if is_news else ():
            link.duct.post(parcel)

    def run(self) -> list[StepOutput]:
        if self._roll.steps:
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
            ranges = [each.stage.layers for each in missing if each.stage]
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
