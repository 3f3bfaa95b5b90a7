"""Runs batches: for an actor's callers, and for code that awaits a batch function directly."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from math import inf
from types import CoroutineType
from typing import TYPE_CHECKING, Any, TypeVar

from headway.exceptions import InvalidRequest
from headway.scheduling.tasks.mailbox import BatchLimits, QueuedCall
from headway.telemetry import tracing
from headway.urgency import Origin, Urgency, adopt_urgency
from headway.validation.values import is_finite_number

if TYPE_CHECKING:
    from headway.telemetry.spans import Span

C = TypeVar("C", bound=QueuedCall)


@dataclass(frozen=True)
class BatchFunction:
    function: Callable[..., Any]
    label: str
    """The function's name in traces."""
    names: tuple[str, ...]
    """The parameters' names, without `self`. With more than one, an item is a tuple."""
    limits: BatchLimits
    size_fn: Callable[[list[Any]], float]
    overlaps: bool = False

    def item(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Raises if the arguments cannot be in any batch, or if the size function does."""
        if len(args) > len(self.names) or kwargs.keys() != set(self.names[len(args) :]):
            raise TypeError(f"{self.function.__name__} takes one each of {', '.join(self.names)}")
        parts = (*args, *(kwargs[name] for name in self.names[len(args) :]))
        item = parts if len(parts) > 1 else parts[0]
        size = self.size_fn([item])
        if not (is_finite_number(size) and size <= self.limits.max_size):
            most = self.limits.max_size
            raise InvalidRequest(
                f"the item's size is {size!r:.60}, and max_batch_size is {most}; split it"
            )
        return item

    async def run(
        self,
        owner: tuple[Any, ...],
        calls: list[C],
        answer: Callable[[C, Any], None],
        fail: Callable[[C, BaseException], None],
    ) -> None:
        """A batch that fails is run again in halves, so that only a bad item fails.

        `owner` holds `self` for a method. Over a sync function this never suspends.
        """
        spans = {
            call: span
            for call in calls
            if call.urgency.origin
            and (span := tracing.begin_item(f"item {self.label}", call.urgency))
        }
        try:
            await self._run(owner, calls, answer, fail, spans)
        finally:
            for span in spans.values():
                span.end()

    async def _run(
        self,
        owner: tuple[Any, ...],
        calls: list[C],
        answer: Callable[[C, Any], None],
        fail: Callable[[C, BaseException], None],
        spans: Mapping[C, "Span"],
    ) -> None:
        adopt_urgency(urgency := _shared_urgency([call.urgency for call in calls]))
        traced = [spans[call] for call in calls if call in spans] if spans else None
        batch = traced and tracing.begin_batch(f"batch {self.label}", urgency, traced, len(calls))
        items = [call.item for call in calls]
        columns = map(list, zip(*items, strict=True)) if len(self.names) > 1 else [items]
        try:
            results = self.function(*owner, *columns)
            results = _as_list(await results if type(results) is CoroutineType else results, calls)
        except Exception as error:
            if batch:
                batch.fail(error)
            if len(calls) == 1:
                if traced:
                    traced[0].fail(error)
                fail(calls[0], error)
                return
        else:
            for call, result in zip(calls, results, strict=True):
                answer(call, result)
            return
        finally:
            if batch:
                batch.end()
        await self._run(owner, calls[: len(calls) // 2], answer, fail, spans)
        await self._run(owner, calls[len(calls) // 2 :], answer, fail, spans)


def _as_list(results: Any, calls: Sequence[QueuedCall]) -> list[Any]:
    if isinstance(results, Mapping | Set | str | bytes) or results is None:
        raise TypeError(f"a batch must give a list of results; got a {type(results).__name__}")
    if len(listed := list(results)) != len(calls):
        raise ValueError(f"a batch of {len(calls)} items gave {len(listed)} results")
    return listed


def _shared_urgency(urgencies: list[Urgency]) -> Urgency:
    """The best priority and the latest deadline: the batch is wanted while any item is."""
    latest = max(inf if each.deadline is None else each.deadline for each in urgencies)
    best = min(urgencies, key=lambda each: each.priority)
    origin = _shared_origin([each.origin for each in urgencies])
    return replace(best, deadline=None if latest == inf else latest, origin=origin)


def _shared_origin(origins: list[Origin | None]) -> Origin | None:
    """The first origin. It keeps its request id only if every item is of that request."""
    if (first := next(filter(None, origins), None)) is None:
        return None
    is_alone = all(each and each.request_id == first.request_id for each in origins)
    return first if is_alone else first._replace(request_id=None)


def batch_function(method: object) -> BatchFunction | None:
    return getattr(method, "_headway_batch", None)
