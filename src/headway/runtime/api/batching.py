"""`@headway.batch`: an actor's method that takes its callers' items a batch at a time."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from math import inf
from typing import Any

from headway.runtime.core.batch_pool import BatchFunction
from headway.runtime.core.signatures import is_generator
from headway.scheduling.tasks.mailbox import BatchLimits
from headway.validation.values import Rule, number_rule, positive_rule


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
    Code in the same process may await an async one with a single item, as in Ray Serve.
    """
    _check_size(max_batch_size)
    _check_wait(batch_wait_timeout_s)
    Rule(callable, "a function of a list").check("batch_size_fn", batch_size_fn)

    def mark(function: Any) -> Any:
        names = tuple(inspect.signature(function).parameters) if callable(function) else ()
        self_count = int(names[:1] == ("self",))
        if is_generator(function) or not names[self_count:]:
            raise TypeError(
                "@batch goes on a method that takes a list and returns one: "
                "def forward(self, items: list) -> list"
            )
        limits = BatchLimits(
            max_batch_size, batch_wait_timeout_s, partial(_size_or_infinity, batch_size_fn)
        )
        label = function.__qualname__.rpartition("<locals>.")[2]
        pool = BatchFunction(function, label, names[self_count:], limits, batch_size_fn)

        @wraps(function)
        async def submit_one(*args: Any, **kwargs: Any) -> Any:
            from headway.runtime.core.local_pools import submit  # asyncio is slow to import

            return await submit(pool, args[:self_count], args[self_count:], kwargs)

        marked: Any = submit_one if inspect.iscoroutinefunction(function) else function
        marked._headway_batch = pool
        marked.set_max_batch_size = lambda size: setattr(limits, "max_size", _check_size(size))
        marked.set_batch_wait_timeout_s = lambda s: setattr(limits, "wait_seconds", _check_wait(s))
        return marked

    return mark if method is None else mark(method)


def _check_size(size: float) -> float:
    positive_rule("above 0").check("max_batch_size", size)
    return size


def _check_wait(seconds: float) -> float:
    number_rule("0 or more").check("batch_wait_timeout_s", seconds)
    return seconds


def _size_or_infinity(size_fn: Callable[[list[Any]], float], items: list[Any]) -> float:
    try:
        return float(size_fn(items))
    except Exception:
        return inf  # each item has been sized alone, so a smaller batch will fit
