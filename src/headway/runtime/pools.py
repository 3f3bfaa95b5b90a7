"""Runs batches: for an actor's callers, and for code that awaits a batch function directly."""

import time
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from math import inf
from types import CoroutineType
from typing import Any, TypeVar

from headway.exceptions import InvalidRequest
from headway.scheduling.mailbox import Call, Pool
from headway.urgency import Urgency, adopt_urgency, is_finite_number

C = TypeVar("C", bound=Call)


@dataclass(frozen=True)
class BatchFunction:
    function: Callable[..., Any]
    names: tuple[str, ...]
    """Of its parameters, without `self`. With more than one, an item is a tuple."""
    pool: Pool
    size_fn: Callable[[list[Any]], float]

    def item(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Raises if the arguments cannot be in any batch, or if the size function does."""
        if len(args) > len(self.names) or kwargs.keys() != set(self.names[len(args) :]):
            raise TypeError(f"{self.function.__name__} takes one each of {', '.join(self.names)}")
        parts = (*args, *(kwargs[name] for name in self.names[len(args) :]))
        item = parts if len(parts) > 1 else parts[0]
        size = self.size_fn([item])
        if not (is_finite_number(size) and size <= self.pool.max_size):
            most = self.pool.max_size
            raise InvalidRequest(
                f"the item's size is {size!r:.60}, and max_batch_size is {most}; split it"
            )
        return item

    async def run(
        self,
        owner: tuple[Any, ...],
        calls: list[C],
        answer: Callable[[C, Any], None],
        refuse: Callable[[C, BaseException], None],
    ) -> None:
        """A batch that fails is run again in halves, so that an item harms no other.

        `owner` holds `self` for a method. Over a sync function this never suspends.
        """
        adopt_urgency(_shared_urgency([call.urgency for call in calls]))
        items = [call.item for call in calls]
        columns = map(list, zip(*items, strict=True)) if len(self.names) > 1 else [items]
        try:
            results = self.function(*owner, *columns)
            results = _as_list(await results if type(results) is CoroutineType else results, calls)
        except Exception as error:
            if len(calls) == 1:
                refuse(calls[0], error)
                return
        else:
            for call, result in zip(calls, results, strict=True):
                answer(call, result)
            return
        await self.run(owner, calls[: len(calls) // 2], answer, refuse)
        await self.run(owner, calls[len(calls) // 2 :], answer, refuse)


def forgiving_size(size_fn: Callable[[list[Any]], float], items: list[Any]) -> float:
    try:
        return float(size_fn(items))
    except Exception:
        return inf  # each has been sized alone, so they can still go in smaller batches


def has_expired(urgency: Urgency) -> bool:
    return urgency.deadline is not None and urgency.deadline <= time.monotonic()


def _as_list(results: Any, calls: Sequence[Call]) -> list[Any]:
    if isinstance(results, Mapping | Set | str | bytes) or results is None:
        raise TypeError(f"a batch must give a list of results; got a {type(results).__name__}")
    if len(listed := list(results)) != len(calls):
        raise ValueError(f"a batch of {len(calls)} items gave {len(listed)} results")
    return listed


def _shared_urgency(urgencies: list[Urgency]) -> Urgency:
    """The best priority and the latest deadline: the batch is wanted while any item is."""
    latest = max(inf if each.deadline is None else each.deadline for each in urgencies)
    best = min(urgencies, key=lambda each: each.priority)
    return replace(best, deadline=None if latest == inf else latest)
