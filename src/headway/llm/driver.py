"""Steps one engine on behalf of any number of threads, with no thread of its own."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from threading import Condition

from headway.llm.core import EngineCore
from headway.llm.messages import Delta, Request


class Driver:
    """A caller that is waiting for output runs the next step, and hands others what is theirs.

    So an urgent call from one thread cuts into a bulk call from another.
    """

    def __init__(self, core: EngineCore) -> None:
        self.core = core
        self.unclaimed = deque[Delta]()
        """The deltas of requests that were added to the core directly."""
        self._mailboxes: dict[str, deque[Delta]] = {}  # by request, until its last delta
        self._changed = Condition()
        self._busy = False  # a thread is using the core
        self._queued = 0  # threads waiting in `exclusive`, who go before further steps

    def run(self, requests: Sequence[Request]) -> Generator[Delta, None, None]:
        """Yields the requests' deltas. Leaving early aborts those that are unfinished."""
        mailbox, unfinished = deque[Delta](), {request.id for request in requests}
        self._mailboxes.update(dict.fromkeys(unfinished, mailbox))
        try:
            self.core.submit(requests)
            while unfinished:
                self.step(unless=lambda: bool(mailbox))
                while mailbox:
                    delta = mailbox.popleft()
                    if delta.is_last:
                        unfinished.remove(delta.request_id)
                    yield delta
        finally:
            if unfinished:
                self.core.cancel(unfinished)

    def step(self, *, unless: Callable[[], bool] = lambda: False) -> None:
        """Runs a step as soon as the core is free, or returns as soon as `unless` holds."""
        with self._changed:
            self._changed.wait_for(lambda: unless() or not (self._busy or self._queued))
            if unless():
                return
            self._busy = True
        try:
            for delta in self.core.step():
                mailbox = self._mailboxes.pop if delta.is_last else self._mailboxes.get
                mailbox(delta.request_id, self.unclaimed).append(delta)
        finally:
            self._release()

    @contextmanager
    def exclusive(self) -> Iterator[EngineCore]:
        """The core, between steps, with everything that was submitted or cancelled taken in."""
        with self._changed:
            self._queued += 1
            try:
                self._changed.wait_for(lambda: not self._busy)
            finally:
                self._queued -= 1
            self._busy = True
        try:
            self.core.read_inbox()
            yield self.core
        finally:
            self._release()

    def _release(self) -> None:
        with self._changed:
            self._busy = False
            self._changed.notify_all()
