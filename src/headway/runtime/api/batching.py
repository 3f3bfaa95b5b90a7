"""`@headway.batch`: an actor's method that takes its callers' items a batch at a time."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from inspect import Parameter
from math import inf
from typing import Any

from headway.runtime.core.batch_pool import BatchFunction
from headway.runtime.core.signatures import bare_signature, is_async
from headway.scheduling.tasks.mailbox import BatchLimits
from headway.validation.values import Rule, int_rule, number_rule, positive_rule

SizeFunction = Callable[[list[Any]], float]


def batch(
    method: Callable[..., Any] | None = None,
    /,
    *,
    max_batch_size: float = 10,
    batch_wait_timeout_s: float = 0.0,
    max_concurrent_batches: int = 1,
    batch_size_fn: SizeFunction | None = None,
) -> Any:
    """Makes a method a pool. It takes a list and returns one as long; each caller sends one item.

    A batch holds items of one priority class, up to `max_batch_size` as `batch_size_fn` counts
    them. With several parameters, each gets a list, and `batch_size_fn` gets the first.
    A batch that raises is run again in halves, so the method must be safe to repeat.
    Code in the same process may await an async one with a single item, as in Ray Serve.

    An async generator yields one list a step, and each caller iterates over its own elements.
    The element `StopIteration` ends that caller's stream.
    """
    size_fn = len if batch_size_fn is None else batch_size_fn
    Rule(callable, "a function of a list", callable).check("batch_size_fn", size_fn)
    _check_size(max_batch_size)
    _check_wait(batch_wait_timeout_s)
    int_rule("1 or more", 1).check("max_concurrent_batches", max_concurrent_batches)

    def mark(function: Any) -> Any:
        names = tuple(inspect.signature(function).parameters) if callable(function) else ()
        self_count = int(names[:1] in (("self",), ("cls",)))
        signature = names[self_count:] and bare_signature(inspect.unwrap(function), skip=self_count)
        if not signature:
            raise TypeError(
                "@batch goes on a method that takes a list and returns one: "
                "def forward(self, items: list) -> list"
            )
        overlaps = inspect.isgeneratorfunction(function) or max_concurrent_batches > 1
        if overlaps and not is_async(function):
            raise TypeError(
                f"{function.__name__} must be an async def, since its batches stream or overlap"
            )
        kinds = [each.kind for each in signature.parameters.values()]
        arity = len(kinds) if max(kinds) <= Parameter.POSITIONAL_OR_KEYWORD else None
        size = size_fn if arity == 1 or size_fn is len else partial(_size_of_firsts, size_fn)
        limits = BatchLimits(max_batch_size, batch_wait_timeout_s, partial(_size_or_infinity, size))
        label = function.__qualname__.rpartition("<locals>.")[2]
        streams = inspect.isasyncgenfunction(function)
        pool = BatchFunction(
            function, label, signature, arity, limits, size, streams, max_concurrent_batches
        )
        marked = _entry_point(pool, self_count) if is_async(function) else function
        marked._headway_batch = pool
        marked.set_max_batch_size = lambda n: setattr(limits, "max_size", _check_size(n))
        marked.set_batch_wait_timeout_s = lambda s: setattr(limits, "wait_seconds", _check_wait(s))
        return marked

    return mark if method is None else mark(method)


def _entry_point(pool: BatchFunction, self_count: int) -> Any:
    """What code in the same process calls with one item."""

    async def submit_one(*args: Any, **kwargs: Any) -> Any:
        from headway.runtime.core.local_pools import submit  # asyncio is slow to import

        return await submit(pool, args[:self_count], args[self_count:], kwargs)

    def stream_one(*args: Any, **kwargs: Any) -> Any:
        from headway.runtime.core.local_pools import stream

        return stream(pool, args[:self_count], args[self_count:], kwargs)

    return wraps(pool.function)(stream_one if pool.streams else submit_one)


def _check_size(size: float) -> float:
    positive_rule("above 0").check("max_batch_size", size)
    return size


def _check_wait(seconds: float) -> float:
    number_rule("0 or more").check("batch_wait_timeout_s", seconds)
    return seconds


def _size_of_firsts(size_fn: SizeFunction, items: list[Any]) -> float:
    return size_fn([item.values[0] for item in items])


def _size_or_infinity(size_fn: SizeFunction, items: list[Any]) -> float:
    try:
        return float(size_fn(items))
    except Exception:
        return inf  # each item has been sized alone, so a smaller batch will fit
