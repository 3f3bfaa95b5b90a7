"""Runs batches: for an actor's callers, and for code that awaits a batch function directly."""

from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence, Set
from contextlib import aclosing
from dataclasses import dataclass, replace
from inspect import Signature
from math import inf
from types import CoroutineType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from headway.exceptions import HeadwayError, InvalidRequest
from headway.runtime.backend import Arguments
from headway.scheduling.tasks.mailbox import BatchLimits, QueuedCall
from headway.telemetry import tracing
from headway.urgency import Origin, Urgency, adopt_urgency
from headway.validation.values import is_finite_number

if TYPE_CHECKING:
    from headway.telemetry.spans import Span

C = TypeVar("C", bound=QueuedCall)


class OversizedItem(InvalidRequest, RuntimeError):
    """An item is larger than a whole batch may be. Ray Serve raises a `RuntimeError`."""


class WrongBatchLength(HeadwayError, ValueError):
    """A batch function did not give one result for each item."""


class _Row(NamedTuple):
    """One caller's arguments. The last of the `values` are those of the `keywords`."""

    values: tuple[Any, ...]
    keywords: tuple[str, ...] = ()


class _Replies(NamedTuple, Generic[C]):
    answer: Callable[[C, Any], None]
    fail: Callable[[C, BaseException], None]
    send: Callable[[list[C], list[Any]], Awaitable[bool]] | None


@dataclass(frozen=True)
class BatchFunction:
    function: Callable[..., Any]
    label: str
    """The function's name in traces."""
    signature: Signature
    """Without `self`."""
    arity: int | None
    """The number of parameters, if all are positional. Unless it is 1, an item is a `_Row`."""
    limits: BatchLimits
    size_fn: Callable[[list[Any]], float]
    streams: bool
    max_concurrent: int

    @property
    def overlaps(self) -> bool:
        """Whether its batches may run beside others. Only `local_pools` runs such a function."""
        return self.streams or self.max_concurrent > 1

    def item(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Raises if the arguments cannot be in any batch, or if the size function does."""
        if kwargs or len(args) != self.arity:
            args, kwargs = self._bind(args, kwargs)
        item = args[0] if self.arity == 1 else _Row((*args, *kwargs.values()), tuple(kwargs))
        size = self.size_fn([item])
        if not (is_finite_number(size) and size <= self.limits.max_size):
            most = self.limits.max_size
            raise OversizedItem(
                f"the item's size is {size!r:.60}, and max_batch_size is {most}; split it"
            )
        return item

    async def run(
        self,
        owner: tuple[Any, ...],
        calls: list[C],
        answer: Callable[[C, Any], None],
        fail: Callable[[C, BaseException], None],
        send: Callable[[list[C], list[Any]], Awaitable[bool]] | None = None,
    ) -> None:
        """A batch that fails is run again in halves, so that only a bad item fails. A stream that
        has sent a step is not: a second run would repeat the step, or go on differently.

        `owner` holds `self` for a method. `send` takes each step of a stream, and says whether to
        go on. Over a sync function this never suspends.
        """
        spans = {
            call: span
            for call in calls
            if call.urgency.origin
            and (span := tracing.begin_item(f"item {self.label}", call.urgency))
        }
        try:
            for alike in [calls] if self.arity == 1 else split(calls, _shape):
                await self._run(owner, alike, _Replies(answer, fail, send), spans)
        finally:
            for span in spans.values():
                span.end()

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Spells a call in one way, so that callers who order or name their arguments differently
        share a batch."""
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.label}(): {error}") from None
        if not (args or kwargs):
            raise TypeError(f"{self.label}() takes an item")
        named = [name for name in self.signature.parameters if name in bound.kwargs]
        return bound.args, {name: kwargs[name] for name in [*named, *sorted(bound.kwargs)]}

    def _call(self, owner: tuple[Any, ...], items: list[Any]) -> Any:
        if self.arity == 1:
            return self.function(*owner, items)
        columns = list(map(list, zip(*[item.values for item in items], strict=True)))
        count = len(columns) - len(keywords := items[0].keywords)
        named = dict(zip(keywords, columns[count:], strict=True))
        return self.function(*owner, *columns[:count], **named)

    async def _run(
        self,
        owner: tuple[Any, ...],
        calls: list[C],
        replies: _Replies[C],
        spans: Mapping[C, "Span"],
    ) -> None:
        adopt_urgency(urgency := _shared_urgency([call.urgency for call in calls]))
        traced = [spans[call] for call in calls if call in spans] if spans else None
        batch = traced and tracing.begin_batch(f"batch {self.label}", urgency, traced, len(calls))
        has_sent = False
        try:
            results = self._call(owner, [call.item for call in calls])
            if replies.send:
                async with aclosing(results) as steps:
                    async for step in steps:
                        elements, has_sent = _as_list(step, calls), True
                        if not await replies.send(calls, elements):
                            break
                results = [None] * len(calls)
            results = _as_list(await results if type(results) is CoroutineType else results, calls)
        except Exception as error:
            if batch:
                batch.fail(error)
            if len(calls) == 1 or has_sent:
                for span in traced or ():
                    span.fail(error)
                for call in calls:
                    replies.fail(call, error)
                return
        else:
            for call, result in zip(calls, results, strict=True):
                replies.answer(call, result)
            return
        finally:
            if batch:
                batch.end()
        await self._run(owner, calls[: len(calls) // 2], replies, spans)
        await self._run(owner, calls[len(calls) // 2 :], replies, spans)


def split(calls: list[C], key: Callable[[C], Hashable]) -> Iterable[list[C]]:
    """Groups the calls that have equal keys, and keeps their order."""
    groups: dict[Hashable, list[C]] = {}
    for call in calls:
        groups.setdefault(key(call), []).append(call)
    return groups.values()


def _shape(call: QueuedCall) -> Hashable:
    return len(call.item.values), call.item.keywords


def _as_list(results: Any, calls: Sequence[QueuedCall]) -> list[Any]:
    if isinstance(results, Mapping | Set | str | bytes) or results is None:
        raise TypeError(f"a batch must give a list of results; got a {type(results).__name__}")
    if len(listed := list(results)) != len(calls):
        raise WrongBatchLength(f"a batch of {len(calls)} items gave {len(listed)} results")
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
