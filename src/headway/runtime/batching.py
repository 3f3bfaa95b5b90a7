"""`@headway.batch`: an actor's method that takes its callers' items a batch at a time."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any

from headway.exceptions import InvalidRequest
from headway.scheduling.mailbox import Pool
from headway.urgency import is_finite_number


@dataclass(frozen=True)
class BatchSettings:
    max_size: float
    wait_seconds: float
    size_fn: Callable[[list[Any]], float]

    def check(self, item: object) -> None:
        """Raises if an item cannot be in any batch, or if the size function does."""
        size = self.size_fn([item])
        if not (is_finite_number(size) and size <= self.max_size):
            raise InvalidRequest(
                f"the item's size is {size!r:.60}, and max_batch_size is {self.max_size}; split it"
            )

    def pool(self) -> Pool:
        return Pool(self.max_size, self.wait_seconds, self._size)

    def _size(self, items: list[Any]) -> float:
        try:
            return float(self.size_fn(items))
        except Exception:
            return inf  # each has been sized alone, so they can still go in smaller batches


def batch(
    method: Callable[..., Any] | None = None,
    /,
    *,
    max_batch_size: float = 10,
    batch_wait_timeout_s: float = 0.0,
    batch_size_fn: Callable[[list[Any]], float] = len,
) -> Any:
    """Makes a method a pool. It takes a list and returns one as long; each caller sends one item.

    A batch holds items of one priority class, up to `max_batch_size` as `batch_size_fn` counts
    them. A batch that raises is run again in halves, so the method must be safe to repeat.
    """
    if not (is_finite_number(max_batch_size) and max_batch_size > 0):
        raise InvalidRequest(f"max_batch_size must be above 0; got {max_batch_size!r}")
    if not (is_finite_number(batch_wait_timeout_s) and batch_wait_timeout_s >= 0):
        raise InvalidRequest(
            f"batch_wait_timeout_s must be 0 or more; got {batch_wait_timeout_s!r}"
        )
    if not callable(batch_size_fn):
        raise InvalidRequest(f"batch_size_fn must be a function of a list; got {batch_size_fn!r}")

    def mark(method: Any) -> Any:
        streams = inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method)
        if streams or not callable(method) or len(inspect.signature(method).parameters) != 2:
            raise TypeError(
                "@batch goes on a method that takes one list and returns one: "
                "def forward(self, items: list) -> list"
            )
        method._headway_batch = BatchSettings(max_batch_size, batch_wait_timeout_s, batch_size_fn)
        return method

    return mark if method is None else mark(method)


def batch_settings(method: object) -> BatchSettings | None:
    return getattr(method, "_headway_batch", None)
