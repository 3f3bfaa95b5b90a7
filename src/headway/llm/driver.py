"""Steps one engine on behalf of any number of threads, with no thread of its own."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from headway.engine.core import EngineCore
from headway.engine.messages import Delta, Request
from headway.runtime.interrupts import Uninterrupted


class Driver:
    """A caller that is waiting for output runs the next step, and hands others what is theirs.

    So an urgent call from one thread cuts into a bulk call from another.
    """

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._mailboxes: dict[str, deque[Delta]] = {}  # by request, while its deltas are wanted
        self._changed = threading.Condition()
        self._busy = False  # a thread is using the core
        self._queued = 0  # threads waiting in `exclusive`, who go before further steps

    def route(self, request_ids: Iterable[str], mailbox: deque[Delta]) -> None:
        self._mailboxes.update(dict.fromkeys(request_ids, mailbox))

    def run(self, requests: Sequence[Request]) -> Generator[Delta, None, None]:
        """Yields the requests' deltas. Leaving early aborts those that are unfinished."""
        mailbox, unfinished = deque[Delta](), {request.id for request in requests}
        try:
            with Uninterrupted():
                self.route(unfinished, mailbox)
                self._core.inbox.submit(requests)
            while unfinished:
                self.step(unless=lambda: bool(mailbox))
                while mailbox:
                    delta = mailbox.popleft()
                    if delta.is_last:
                        unfinished.remove(delta.request_id)
                    yield delta
        finally:
            with Uninterrupted():
                self._core.inbox.cancel(unfinished)
                for request_id in unfinished:
                    self._mailboxes.pop(request_id, None)

    def step(self, *, unless: Callable[[], bool] = lambda: False) -> None:
        """Runs a step as soon as the core is free, or returns as soon as `unless` holds."""
        with ExitStack() as turn:
            with self._changed:
                self._changed.wait_for(lambda: unless() or not (self._busy or self._queued))
                if unless():
                    return
                self._claim(turn)
            for delta in self._core.step():
                find = self._mailboxes.pop if delta.is_last else self._mailboxes.get
                if (mailbox := find(delta.request_id, None)) is not None:
                    mailbox.append(delta)

    @contextmanager
    def exclusive(self) -> Iterator[EngineCore]:
        """The core, between steps, with everything that was submitted or cancelled taken in."""
        with ExitStack() as turn:
            turn.enter_context(Uninterrupted())
            with self._changed:
                self._queued += 1
                self._changed.wait_for(lambda: not self._busy)
                self._queued -= 1
                self._claim(turn)
            while self._core.inbox:
                self._core.read_inbox()
            yield self._core

    def _claim(self, turn: ExitStack) -> None:
        turn.enter_context(Uninterrupted())
        turn.callback(self._release)
        self._busy = True

    def _release(self) -> None:
        with self._changed:
            self._busy = False
            self._changed.notify_all()
