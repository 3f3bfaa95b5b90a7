"""Chooses what a full queue sheds."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Protocol, TypeVar

from headway.urgency import Urgency


class _Work(Protocol):
    @property
    def urgency(self) -> Urgency: ...


W = TypeVar("W", bound=_Work)


def overflow(
    unstarted: Collection[W], limit: int, seniority: Callable[[W], tuple[float, int]]
) -> list[W]:
    """What must go for `limit` to remain: each time the least urgent and newest of the tenant with
    most queued. `seniority` is that of the `FairQueue` which holds them."""
    if len(unstarted) <= limit:
        return []
    queued = defaultdict[str, list[W]](list)
    for work in sorted(unstarted, key=seniority):
        queued[work.urgency.tenant].append(work)
    return [
        max(filter(None, queued.values()), key=lambda q: (len(q), seniority(q[-1]))).pop()
        for _ in range(len(unstarted) - limit)
    ]
