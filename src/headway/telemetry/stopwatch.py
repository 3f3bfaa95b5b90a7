"""How long one piece of work waits: in a queue, and for its device."""

import time


class Stopwatch:
    """It starts in the queue. Whoever runs the work writes to it, and any thread may read it."""

    __slots__ = ("_queue", "_queued_since", "asked_at", "began", "device", "ended")

    def __init__(self) -> None:
        self.began = self.asked_at = time.monotonic()
        """`asked_at` is moved back to when the caller asked, if that is known."""
        self.ended: float | None = None
        self.device = 0.0
        """Seconds for which the work could have run, and the device was another's."""
        self._queue = 0.0
        self._queued_since: float | None = self.began

    @property
    def is_queued(self) -> bool:
        return self._queued_since is not None

    def queue(self, now: float) -> float:
        """Seconds in the queue so far."""
        seconds, since = self._queue, self._queued_since
        return seconds if since is None else seconds + max(0, now - since)

    def admit(self, now: float, for_device: float = 0.0) -> None:
        """Up to `for_device` seconds of the wait that this ends were spent on the device's turn."""
        since, self._queued_since = self._queued_since, None
        if since is not None:
            for_device = min(for_device, now - since)
            self._queue += now - since - for_device
            self.device += for_device

    def requeue(self, now: float) -> None:
        if self._queued_since is None:
            self._queued_since, self.ended = now, None

    def stop(self, now: float) -> None:
        self.admit(now)
        self.ended = now
