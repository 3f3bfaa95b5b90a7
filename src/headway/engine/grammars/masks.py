"""The engine's side of grammars: it sends workers the new tokens, and collects the next masks."""

import time
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from itertools import count

from headway.engine.grammars.messages import START, GrammarMask, Guess, MaskResponse
from headway.engine.grammars.pool import (
    MAX_WORKER_LOSSES,
    GrammarMatcher,
    GrammarRefused,
    GrammarWorker,
    WorkerKey,
    WorkerLost,
    cannot_follow,
    wait,
    workers_lost,
)
from headway.exceptions import HeadwayError, InvalidRequest
from headway.scheduling.tokens.draft_lengths import NO_DRAFTS, DraftBounds
from headway.scheduling.tokens.limits import SchedulerPolicy
from headway.scheduling.tokens.masks import MaskDemand, MaskPlanner, MaskRole
from headway.scheduling.tokens.sequence import Sequence
from headway.urgency import PriorityClass

ACTIVE_BYTES = 2 * 2**30
ORDINARY_BYTES = 16 * 2**20
"""Workers with replies under way share `ACTIVE_BYTES`, for what each takes past this."""
RESPONSE_SECONDS = {MaskRole.QUICK: 0.05, MaskRole.SLOW: 0.05, MaskRole.WORSE: 0.001}
"""How long a worker goes on starting masks before it answers."""
IDLE_SECONDS = 0.05
"""How often an engine that has only masks to wait for checks its deadlines."""
_CHECK_SECONDS = 0.001

Found = dict[Sequence, GrammarMask | HeadwayError]


@dataclass(eq=False, kw_only=True)
class _Group(MaskDemand):
    """The replies that share a worker."""

    matcher: GrammarMatcher
    key: WorkerKey
    worker: GrammarWorker | None
    replies: dict[int, "_Reply"] = field(default_factory=dict)
    waiting: dict[int, "_Reply"] = field(default_factory=dict)  # replies that lack a mask
    losses: int = 0  # workers lost since its last mask
    is_drafting: bool = False  # whether its worker's last request asked for drafts
    may_draft: bool = True  # until a worker passes a limit while it drafts

    def guesses(self) -> dict[int, Guess]:
        return {
            key: Guess(reply.sequence.drafts, reply.sequence.draft_chances, reply.bounds)
            for key, reply in self.waiting.items()
            if reply.bounds.most
        }


@dataclass(slots=True, eq=False)
class _Reply:
    key: int
    sequence: Sequence
    group: _Group
    sent: int = 0  # how many of its output's tokens the group's worker has been given
    bounds: DraftBounds = NO_DRAFTS


class MaskCollector:
    """Gets each sequence with a grammar its next mask. For the engine's thread.

    If a worker is lost, its replacement catches up from the replies' tokens.
    """

    def __init__(self, policy: SchedulerPolicy) -> None:
        self.planner = MaskPlanner(policy)
        self.busy: dict[_Group, None] = {}
        """The groups that want masks, or whose worker has yet to answer."""
        self._groups: dict[WorkerKey, _Group] = {}
        self._replies: dict[Sequence, _Reply] = {}
        self._keys = count(START + 1)
        self._found: Found = {}

    def want(
        self, sequence: Sequence, matcher: GrammarMatcher, bounds: DraftBounds = NO_DRAFTS
    ) -> None:
        """`collect` will give the mask after the sequence's last token. With it come drafts: the
        sequence's own as far as the grammar allows, and the tokens that the grammar forces."""
        reply = self._replies.get(sequence) or self._join(sequence, matcher)
        group, reply.bounds = reply.group, bounds
        if group not in self.busy:
            group.since = time.monotonic()
            self.busy[group] = None
        group.waiting[reply.key] = reply

    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended. Any work that was for it alone stops."""
        if not (reply := self._replies.pop(sequence, None)):
            return
        group = reply.group
        del group.replies[reply.key]
        group.waiting.pop(reply.key, None)
        if group.worker:
            group.worker.ended.append(reply.key)
        if not group.replies:
            del self._groups[group.key]
            if group.role:
                self._close_worker(group)
            elif group.worker:
                group.matcher.grammars.release(group.key, group.worker)
        self._update_busy(group)

    def collect(
        self, best: PriorityClass, *, is_idle: bool, is_interrupted: Callable[[], bool]
    ) -> Found:
        """Waits briefly for the `best` class's quick masks, and if `is_idle`, first for any."""
        awaited = self._ask(best)
        give_up_at = time.monotonic() + IDLE_SECONDS
        while is_idle and not self._found and time.monotonic() < give_up_at:
            self._read(best, _CHECK_SECONDS)
            awaited += self._ask(best)
            if is_interrupted():
                break
        give_up_at = time.monotonic() + self.planner.wait_seconds
        self._read(best, 0)
        while True:
            awaited = [group for group in awaited if group.role is MaskRole.QUICK] + self._ask(best)
            if not awaited or time.monotonic() > give_up_at or is_interrupted():
                found, self._found = self._found, {}
                return found
            self._read(best, _CHECK_SECONDS)

    def _join(self, sequence: Sequence, matcher: GrammarMatcher) -> _Reply:
        if not (group := self._groups.get(key := matcher.key(sequence.urgency))):
            worker = matcher.grammars.take(key)
            seconds = 0 if worker else matcher.seconds
            group = self._groups[key] = _Group(
                key.priority_class, key.tenant, seconds, matcher=matcher, key=key, worker=worker
            )
        reply = _Reply(next(self._keys), sequence, group)
        self._replies[sequence] = group.replies[reply.key] = reply
        return reply

    def _ask(self, best: PriorityClass) -> list[_Group]:
        """Returns the groups to wait for."""
        started = self.planner.plan(self.busy, best, time.monotonic())
        for group in started:
            assert group.role
            try:
                group.worker = group.worker or group.matcher.relaunch(group.key)
            except HeadwayError as error:
                self._fail(group, error)
                continue
            tokens = {}
            for key, reply in group.waiting.items():
                tokens[key] = reply.sequence.tokens[reply.sequence.prompt_len + reply.sent :]
                reply.sent += len(tokens[key])
            accepted = sum(len(each) - 1 for each in tokens.values() if each)
            draft_seconds = self.planner.draft_seconds(group, self.busy, accepted)
            guesses = group.guesses() if draft_seconds and group.may_draft else {}
            # A worker's first request only compiles.
            group.is_drafting = bool(guesses) and group.worker.has_compiled
            group.worker.ask(tokens, RESPONSE_SECONDS[group.role], guesses, draft_seconds)
        return [group for group in started if group.role is MaskRole.QUICK]

    def _read(self, best: PriorityClass, seconds: float) -> None:
        asked = {group.worker: group for group in self.busy if group.role and group.worker}
        for worker in wait(asked, seconds):
            if (group := asked[worker]).worker is not worker:
                continue  # `_check_memory` closed it after another worker's response
            memory = worker.memory
            try:
                if response := worker.answer():
                    self._take(group, response, best)
            except WorkerLost:
                self._close_worker(group)
                group.losses += 1
                if group.losses >= MAX_WORKER_LOSSES:
                    self._fail(group, workers_lost())
                self._update_busy(group)
            except (GrammarRefused, InvalidRequest) as refusal:
                if group.is_drafting:  # the fault may lie where only a wrong draft leads
                    self._close_worker(group)
                    group.may_draft = False
                    self._update_busy(group)
                else:
                    self._fail(group, cannot_follow(group.matcher.field, refusal))
            if worker.memory > memory:
                self._check_memory()

    def _take(self, group: _Group, response: MaskResponse, best: PriorityClass) -> None:
        self.planner.answered(group, response.seconds, best, time.monotonic())
        drafts = sum(len(mask.drafts) for mask in response.masks.values())
        self.planner.drafted(group, drafts, response.draft_seconds)
        for key, mask in response.masks.items():
            if reply := group.waiting.pop(key, None):
                error = mask.problem and cannot_follow(group.matcher.field, mask.problem)
                self._found[reply.sequence] = error or mask
                group.losses = 0
        self._update_busy(group)

    def _check_memory(self) -> None:
        sizes = {group: group.worker.memory for group in self._groups.values() if group.worker}
        if sum(max(size - ORDINARY_BYTES, 0) for size in sizes.values()) > ACTIVE_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            problem = f"the grammars in use pass {ACTIVE_BYTES >> 20:,} MiB, and it is the largest"
            largest.waiting = dict(largest.replies)
            self._fail(largest, cannot_follow(largest.matcher.field, problem))

    def _fail(self, group: _Group, error: HeadwayError) -> None:
        """Ends the worker, and the replies that wait for it."""
        self._close_worker(group)
        self._found |= {reply.sequence: copy(error) for reply in group.waiting.values()}
        group.waiting.clear()
        self._update_busy(group)

    def _close_worker(self, group: _Group) -> None:
        if group.worker:
            group.worker.close()
        group.worker, group.role, group.seconds = None, None, group.matcher.seconds
        for reply in group.replies.values():
            reply.sent = 0

    def _update_busy(self, group: _Group) -> None:
        if not (group.waiting or group.role):
            self.busy.pop(group, None)
