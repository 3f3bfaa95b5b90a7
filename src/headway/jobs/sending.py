"""Sends jobs' lines to models, as ordinary requests."""

import asyncio
import logging
from collections import defaultdict
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

from pydantic_core import from_json, to_json

from headway.exceptions import (
    DeadlineExceeded,
    HeadwayError,
    ObjectStoreFullError,
    OutOfMemoryError,
    RayError,
    RayTaskError,
    ReplicaDiedError,
    StorageError,
)
from headway.hosting.catalogue import Catalogue, ServedModel
from headway.jobs.records import Batch, LineResult
from headway.jobs.spool import SpooledLine
from headway.protocols.openai.errors import (
    FAILED,
    UPSTREAM_KEY,
    ErrorReply,
    ModelNotFound,
    UpstreamNotReady,
)
from headway.protocols.routes import METHODS, PROBES
from headway.scheduling.routing.shares import JobShares
from headway.urgency import Urgency, adopt_urgency

logger = logging.getLogger("headway.serve")

_SPARE_LINES, _SPARE_BYTES = 128, 16 * 2**20
"""How much a job keeps in flight beyond what its model's replicas take at once."""
_TRANSIENT_CODES = ("overloaded", "unavailable", "model_not_found", UPSTREAM_KEY)
"""Errors that any line would get now. A listed model can be missing only at an upstream."""
_SERVER_FAULTS = (RayError, OutOfMemoryError, StorageError, OSError, MemoryError)
"""The runtime has failed, or the machine has run out of memory, space or descriptors."""
_BLAMELESS_STATUSES = (401, 402, 404, 429)
"""Never blamed on a line, since a small probe may pass a quota that stops every real line."""
SUSPECT_TRIES = 5
"""After this many failures that followed a good probe, a line gets as many tries alone."""


@dataclass(frozen=True)
class RetryLater:
    """The line does not seem to be at fault, and should be sent again."""

    cause: str
    reply: ErrorReply | None = field(default=None, compare=False)
    """What the line fails with, if it proves to be at fault. None if it cannot be."""
    failures: int = 0
    """The tries that have failed just after a probe passed."""


class LineSender:
    """Sends lines to models, and tells a line's own failures from the server's.

    One tenant's jobs of one priority take fair shares of a model here. The engine orders all else.
    """

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        # By tenant, priority and model. An entry lives while some line holds it.
        self._shares = WeakValueDictionary[tuple[str, float, str], JobShares[asyncio.Event]]()
        # By model. They make lines retry singly: after a replica's death, and after many failures.
        self._death_locks = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._suspect_locks = defaultdict[str, asyncio.Lock](asyncio.Lock)

    def max_in_flight(self, line: SpooledLine) -> int:
        """How many lines like this a job should keep in flight, so that some are always queued."""
        return self._capacity(line) + min(_SPARE_LINES, 1 + _SPARE_BYTES // len(line.body))

    async def send(
        self, batch: Batch, line: SpooledLine, expected_cost: float
    ) -> LineResult | RetryLater:
        """This call sets the current urgency, so each line needs its own asyncio task."""
        adopt_urgency(Urgency().override(batch.priority, tenant=batch.tenant))
        try:
            model = self._catalogue.model(line.model)
        except ModelNotFound as error:  # as after a restart with other models
            return RetryLater(str(error))
        try:
            with suppress(ReplicaDiedError):
                return await self._send_in_turn(batch, line, model, expected_cost)
            # A line that kills a replica fails the others there. Retried singly, only it fails.
            async with self._death_locks[line.model]:
                return await self._send_in_turn(batch, line, model, expected_cost)
        except HeadwayError as error:
            reply = ErrorReply.of(error)
            is_transient = reply.code in _TRANSIENT_CODES or isinstance(error, UpstreamNotReady)
            cause = reply.message if is_transient else _server_fault(error)
            if cause is not None:
                return RetryLater(cause, reply if _may_be_line_fault(error, reply) else None)
            if reply is FAILED:  # whose message refers to the log
                logger.error("A line of the batch %s failed: %s", batch.id, error)
            return line.position.refused(reply)
        except Exception as error:
            return RetryLater(_server_fault(error) or f"the server failed ({error!r:.200})", FAILED)

    async def resend(
        self, batch: Batch, line: SpooledLine, expected_cost: float, last: RetryLater
    ) -> LineResult | RetryLater:
        """Sends a probe and then the line, to tell whether the line or the server is at fault.

        A line can cause what looks like a server fault, such as by exhausting its memory.
        """
        if not (last.reply and (body := PROBES.get(METHODS[batch.endpoint]))):
            return await self.send(batch, line, expected_cost)
        is_suspect = last.failures >= SUSPECT_TRIES
        async with self._suspect_locks[line.model] if is_suspect else nullcontext():
            probe = await self.send(batch, line._replace(body=to_json(body)), 1)
            result = await self.send(batch, line, expected_cost)
        if not (isinstance(result, RetryLater) and result.reply):
            return result
        failures = last.failures + isinstance(probe, LineResult)
        if failures < 2 * SUSPECT_TRIES:
            return replace(result, failures=failures)
        logger.error("A line of the batch %s failed: %s", batch.id, result.cause)
        return line.position.refused(result.reply)

    async def _send_in_turn(
        self, batch: Batch, line: SpooledLine, model: ServedModel, expected: float
    ) -> LineResult:
        key = batch.tenant, batch.priority, line.model
        if (shares := self._shares.get(key)) is None:
            shares = self._shares[key] = JobShares()
        turn, cost = asyncio.Event(), None
        shares.add(turn, batch.id, expected)
        try:
            self._release(shares, line)
            await turn.wait()
            model = self._catalogue.models.get(line.model, model)
            reply = await model.respond(METHODS[batch.endpoint], from_json(line.body), line.body)
            result = line.position.answered(*reply)
            cost = result.tally.mean_cost
            return result
        finally:
            shares.remove(turn, cost)
            self._release(shares, line)

    def _release(self, shares: JobShares[asyncio.Event], line: SpooledLine) -> None:
        for turn in shares.release(self._capacity(line)):
            turn.set()

    def _capacity(self, line: SpooledLine) -> int:
        return model.capacity if (model := self._catalogue.models.get(line.model)) else 0


def _may_be_line_fault(error: HeadwayError, reply: ErrorReply) -> bool:
    """A probe's reply needs no shared memory, so it says nothing about a lack of that."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    return reply.status not in _BLAMELESS_STATUSES and not isinstance(cause, ObjectStoreFullError)


def _server_fault(error: BaseException | None) -> str | None:
    """Describes an error that is the server's fault. None for any other."""
    if isinstance(error, RayTaskError):
        return _server_fault(error.cause)
    if isinstance(error, ReplicaDiedError | DeadlineExceeded):  # they derive from server faults
        return None
    return (str(error) or type(error).__name__) if isinstance(error, _SERVER_FAULTS) else None
