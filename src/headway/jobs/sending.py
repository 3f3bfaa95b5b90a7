"""Sends jobs' lines to models, as ordinary requests."""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakValueDictionary

from pydantic_core import from_json

from headway.exceptions import (
    DeadlineExceeded,
    HeadwayError,
    OutOfMemoryError,
    RayError,
    RayTaskError,
    ReplicaDiedError,
    StorageError,
)
from headway.hosting.catalogue import Catalogue, ServedModel
from headway.jobs.records import Batch
from headway.jobs.results import Result
from headway.jobs.spool import Line
from headway.protocols.openai.errors import (
    FAILED,
    UPSTREAM_KEY,
    ErrorReply,
    ModelNotFound,
    UpstreamNotReady,
)
from headway.protocols.routes import METHODS
from headway.scheduling.shares import Shares
from headway.urgency import Urgency, adopt_urgency

logger = logging.getLogger("headway.serve")

_SPARE_LINES, _SPARE_BYTES = 128, 16 * 2**20
"""What a job holds beyond its model's room."""
_MENDABLE = ("overloaded", "unavailable", "model_not_found", UPSTREAM_KEY)
"""Errors that every line would get. A model that is listed can be missing only at an upstream."""
_SERVER_FAULTS = (RayError, OutOfMemoryError, StorageError, OSError, MemoryError)
"""The runtime has failed, or the machine has run out of memory, space or descriptors."""


@dataclass(frozen=True)
class Later:
    """The line is not at fault, and should be sent again."""

    cause: str


class Sender:
    """A tenant's jobs of one priority share each model here. Among the rest, its engine decides."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        # By tenant, priority and model. Each lasts as long as a line that is in it.
        self._shares = WeakValueDictionary[tuple[str, float, str], Shares[asyncio.Event]]()
        self._after_deaths = defaultdict[str, asyncio.Lock](asyncio.Lock)  # by model

    def appetite(self, line: Line) -> int:
        """How many such lines a job should have unrecorded, so that some are always waiting."""
        model = self._catalogue.models.get(line.model)
        spare = min(_SPARE_LINES, 1 + _SPARE_BYTES // len(line.body))
        return spare + (model.room if model else 0)

    async def send(self, batch: Batch, line: Line, expected_cost: float) -> Result | Later:
        """Call it in a task of the line's own."""
        adopt_urgency(Urgency().override(batch.priority, tenant=batch.tenant))
        try:
            model = self._catalogue.model(line.model)
        except ModelNotFound as error:  # as after a restart with other models
            return Later(str(error))
        try:
            with suppress(ReplicaDiedError):
                return await self._in_turn(batch, line, model, expected_cost)
            # A line that kills replicas takes those beside it along. One at a time, only it fails.
            async with self._after_deaths[line.model]:
                return await self._in_turn(batch, line, model, expected_cost)
        except HeadwayError as error:
            reply = ErrorReply.of(error)
            if reply.code in _MENDABLE or isinstance(error, UpstreamNotReady):
                return Later(reply.message)
            if cause := _server_fault(error):
                return Later(cause)
            if reply is FAILED:  # which sends its reader to the log
                logger.error("A line of the batch %s failed: %s", batch.id, error)
            return line.place.refused(reply)
        except (OSError, MemoryError) as error:
            return Later(str(error) or type(error).__name__)

    async def _in_turn(
        self, batch: Batch, line: Line, model: ServedModel, expected: float
    ) -> Result:
        key = batch.tenant, batch.priority, line.model
        if (shares := self._shares.get(key)) is None:
            shares = self._shares[key] = Shares()
        turn, cost = asyncio.Event(), None
        shares.add(turn, batch.id, expected)
        try:
            self._release(shares, line)
            await turn.wait()
            model = self._catalogue.models.get(line.model, model)
            reply = await model.respond(METHODS[batch.endpoint], from_json(line.body), line.body)
            result = line.place.answered(*reply)
            cost = result.tally.mean_cost
            return result
        finally:
            shares.remove(turn, cost)
            self._release(shares, line)

    def _release(self, shares: Shares[asyncio.Event], line: Line) -> None:
        model = self._catalogue.models.get(line.model)
        for turn in shares.release(model.room if model else 0):
            turn.set()


def _server_fault(error: BaseException | None) -> str | None:
    """The cause, if the error says nothing about the line that met it."""
    if isinstance(error, RayTaskError):
        return _server_fault(error.cause)
    if isinstance(error, ReplicaDiedError | DeadlineExceeded):  # they derive from server faults
        return None
    return (str(error) or type(error).__name__) if isinstance(error, _SERVER_FAULTS) else None
