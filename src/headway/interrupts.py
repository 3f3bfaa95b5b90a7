"""Keeps Ctrl-C out of code that would be left with its books half kept."""

# The `signal` module's wrappers convert enums, which takes ten times as long as the calls.
import _signal  # type: ignore[import-not-found]
from threading import get_ident, main_thread
from types import FrameType


class Uninterrupted:
    """A block at whose end any SIGINT is handled. It does nothing outside the main thread."""

    __slots__ = ("_arrived", "_handler")

    def __enter__(self) -> None:
        self._arrived = False
        self._handler = None
        if get_ident() == main_thread().ident and callable(_signal.getsignal(_signal.SIGINT)):
            self._handler = _signal.signal(_signal.SIGINT, self._hold_back)

    def __exit__(self, *_: object) -> None:
        if handler := self._handler:
            _signal.signal(_signal.SIGINT, handler)
            if self._arrived:
                handler(_signal.SIGINT, None)

    def _hold_back(self, number: int, frame: FrameType | None) -> None:
        self._arrived = True
