"""Defers Ctrl-C during code whose state it would leave half updated."""

# The `signal` module's wrappers convert enums, which takes ten times as long as the calls.
from _signal import SIGINT, getsignal, signal  # type: ignore[import-not-found]
from threading import get_ident, main_thread
from types import FrameType


class Uninterrupted:
    """A block at whose end any SIGINT is handled. It does nothing outside the main thread.

    One instance may be nested, and shared by threads.
    """

    __slots__ = ("_arrived", "_depth", "_handler", "_main")

    def __init__(self) -> None:
        self._main = main_thread().ident
        self._depth = 0

    def __enter__(self) -> None:
        if get_ident() == self._main:
            if not self._depth:
                self._arrived = False
                self._handler = callable(getsignal(SIGINT)) and signal(SIGINT, self._defer)
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        if get_ident() == self._main:
            self._depth -= 1
            if not self._depth and (handler := self._handler):
                signal(SIGINT, handler)
                if self._arrived:
                    handler(SIGINT, None)

    def _defer(self, number: int, frame: FrameType | None) -> None:
        self._arrived = True
