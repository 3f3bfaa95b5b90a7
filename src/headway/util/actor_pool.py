"""Spreads calls over a set of actors, like `ray.util.ActorPool`."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import Any

from headway.exceptions import GetTimeoutError, InvalidRequest
from headway.runtime import api
from headway.runtime.api.remote import ActorHandle
from headway.runtime.options import RuntimeOptions
from headway.runtime.refs import ObjectRef
from headway.scheduling.backlog import Backlog
from headway.scheduling.starvation import Starvation
from headway.urgency import current_urgency

Call = Callable[[Any, Any], Any]
"""Takes an actor and a value, and returns a ref: `lambda actor, value: actor.f.remote(value)`."""


@dataclass(eq=False)
class _Submission:
    call: Call
    value: Any
    context: Context
    """The submitter's, which holds its urgency."""
    result: Any = None
    """What `call` returned, once it has had an actor."""


class ActorPool:
    """Gives each actor one call at a time. Waiting calls go in order of urgency, and each keeps the
    urgency with which it was submitted. They start only while one of the pool's methods runs."""

    def __init__(self, actors: Iterable[ActorHandle]) -> None:
        self._idle = list(actors)
        self._pending = Backlog[_Submission](Starvation(*RuntimeOptions().starvation))
        self._running: dict[ObjectRef, tuple[_Submission, ActorHandle]] = {}
        self._unread = OrderedDict[_Submission, None]()  # in the order of submission
        self._finished = OrderedDict[_Submission, None]()  # the unread ones that freed their actors

    def submit(self, fn: Call, value: Any) -> None:
        submission, urgency = _Submission(fn, value, copy_context()), current_urgency()
        self._unread[submission] = None
        self._pending.push(submission, urgency.priority, urgency.tenant, time.monotonic())
        self._dispatch()
        if self._pending:
            self._reclaim(timeout=0)

    def map(self, fn: Call, values: Iterable[Any]) -> Iterator[Any]:
        """Submits every value at once, and yields the results in order. Results of earlier
        submissions that have not been read are dropped."""
        return self._map(fn, values, self.get_next)

    def map_unordered(self, fn: Call, values: Iterable[Any]) -> Iterator[Any]:
        """As `map`, but yields each result when it is ready."""
        return self._map(fn, values, self.get_next_unordered)

    def has_next(self) -> bool:
        return bool(self._unread)

    def get_next(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        """The result of the earliest unread submission. Raises `StopIteration` if there is none.

        After `timeout` seconds it raises `TimeoutError`, and with `ignore_if_timedout` it drops
        the submission too.
        """
        earliest = self._earliest()
        self._donate(earliest)
        if not self._run_until(lambda: earliest in self._finished, timeout, earliest):
            raise self._timed_out(timeout, ignore_if_timedout)
        return self._read(earliest)

    def get_next_unordered(
        self, timeout: float | None = None, ignore_if_timedout: bool = False
    ) -> Any:
        """As `get_next`, but for whichever submission finishes first."""
        self._earliest()
        if not self._run_until(lambda: bool(self._finished), timeout):
            raise self._timed_out(timeout, ignore_if_timedout)
        return self._read(next(iter(self._finished)))

    def has_free(self) -> bool:
        """Whether a submission would start at once."""
        return bool(self._idle) and not self._pending

    def pop_idle(self) -> ActorHandle | None:
        """Takes an idle actor out of the pool."""
        return self._idle.pop() if self.has_free() else None

    def push(self, actor: ActorHandle) -> None:
        """Adds an actor, which must not be in the pool already."""
        if actor in self._idle or any(actor == busy for _, busy in self._running.values()):
            raise InvalidRequest(f"{actor} is in the pool already", "actor")
        self._idle.append(actor)
        self._dispatch()

    def _map(self, fn: Call, values: Iterable[Any], read: Callable[[], Any]) -> Iterator[Any]:
        self._unread.clear()
        self._finished.clear()
        for value in values:
            self.submit(fn, value)
        return (read() for _ in iter(self.has_next, False))

    def _earliest(self) -> _Submission:
        if not self._unread:
            raise StopIteration("the pool has no unread results")
        return next(iter(self._unread))

    def _donate(self, submission: _Submission) -> None:
        urgency = current_urgency()
        if submission.result is not None or not urgency.is_set:
            return
        if urgency.priority < self._pending.priority_of(submission):
            self._pending.remove(submission)
            tenant = submission.context.run(current_urgency).tenant
            self._pending.push(submission, urgency.priority, tenant, time.monotonic())

    def _run_until(
        self, is_done: Callable[[], bool], timeout: float | None, wanted: _Submission | None = None
    ) -> bool:
        """Keeps the actors busy while it waits."""
        give_up_at = None if timeout is None else time.monotonic() + timeout
        self._dispatch()
        while not is_done():
            if not self._running:
                raise InvalidRequest("the pool has no actors; push one", "actors")
            # With nothing to start, only the wanted call matters, and only it gets a donation.
            among = [_last_ref(wanted.result)] if wanted and not self._pending else None
            if not self._reclaim(timeout, among):
                return False
            timeout = None if give_up_at is None else max(0, give_up_at - time.monotonic())
        return True

    def _reclaim(self, timeout: float | None, among: list[ObjectRef] | None = None) -> bool:
        """Frees the actor of one finished call, and says whether there was one."""
        ready, _ = api.wait(among or list(self._running), timeout=timeout)
        for ref in ready:
            submission, actor = self._running.pop(ref)
            self._idle.append(actor)
            if submission in self._unread:
                self._finished[submission] = None
            self._dispatch()
        return bool(ready)

    def _dispatch(self) -> None:
        while self._idle and self._pending:
            submission, actor = self._pending.pop(time.monotonic()), self._idle[-1]
            try:
                result = submission.context.run(submission.call, actor, submission.value)
                self._running[_last_ref(result)] = submission, actor
            except BaseException:
                self._unread.pop(submission, None)
                raise
            self._idle.pop()
            submission.result, submission.value = result, None

    def _read(self, submission: _Submission) -> Any:
        del self._unread[submission], self._finished[submission]
        return api.get(submission.result)

    def _timed_out(self, timeout: float | None, drop: bool) -> GetTimeoutError:
        if drop:
            submission, _ = self._unread.popitem(last=False)
            if submission.result is None:
                self._pending.remove(submission)
            else:  # as in Ray, its actor counts as free, though the call goes on
                self._idle.append(self._running.pop(_last_ref(submission.result))[1])
                self._dispatch()
        return GetTimeoutError(f"the pool had no result within {timeout} s")


def _last_ref(result: object) -> ObjectRef:
    """A call with several results has them all at once."""
    ref = result[-1] if isinstance(result, list) and result else result
    if not isinstance(ref, ObjectRef):
        raise TypeError(f"fn must return a ref, as actor.f.remote(value) does; got {result!r:.60}")
    return ref
