"""Waits for descriptors, with epoll's interface.

The loop would spend a tenth of a round trip in `selectors`, so that is only the fallback.
"""

import select
import selectors

READ, WRITE = select.POLLIN, select.POLLOUT


class _Portable:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self.fileno, self.close = self._selector.fileno, self._selector.close

    def register(self, descriptor: int, events: int) -> None:
        wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if events & WRITE else 0)
        self._selector.register(descriptor, wanted)

    def unregister(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def modify(self, descriptor: int, events: int) -> None:
        if descriptor in self._selector.get_map():
            self.unregister(descriptor)
        if events:
            self.register(descriptor, events)

    def poll(self, timeout: float, most: int) -> list[tuple[int, int]]:
        return [
            (key.fd, READ | (WRITE if events & selectors.EVENT_WRITE else 0))
            for key, events in self._selector.select(timeout)
        ]


def new_poller() -> "select.epoll | _Portable":
    return select.epoll() if hasattr(select, "epoll") else _Portable()
