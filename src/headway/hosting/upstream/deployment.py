"""The deployment that stands for an upstream engine, with all of its models."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from pydantic_core import to_json

from headway.deployments.graph.nodes import Application, Deployment, deployment
from headway.deployments.replica.context import get_replica_context
from headway.deployments.routing.table_cache import current_table_cache
from headway.deployments.specs import DeploymentKey
from headway.exceptions import UpstreamError
from headway.hosting.catalogue import listed_id
from headway.hosting.handle import MODEL_TRAITS
from headway.hosting.semaphore import until_deadline
from headway.hosting.upstream.client import UpstreamAddress, UpstreamClient
from headway.hosting.upstream.gate import ThrottleGate, UpstreamMeter
from headway.hosting.upstream.replies import output_tokens, read_reply
from headway.hosting.upstream.retries import ErrorClassifier
from headway.protocols.dialects import dialect_at
from headway.protocols.parsing import Json, parse_json
from headway.protocols.routes import ROUTES
from headway.runtime.routing import PlainItem
from headway.scheduling.starvation import Starvation
from headway.scheduling.tokens.limits import SchedulerPolicy
from headway.scheduling.upstream.limits import LARGEST_SIZE, UpstreamRequest
from headway.scheduling.upstream.throttle import Throttle
from headway.telemetry.stats import StatsSnapshot, StatsTable
from headway.urgency import current_urgency

BYTES_A_TOKEN = 4
_OWN_FIELDS = ("priority", "service_tier")
_STREAM_FIELDS = ("stream", "stream_options")
_AWAITED = "the upstream had answered"

Steps = AsyncGenerator[list[Json], None]


class Relay:
    def __init__(self, client: UpstreamClient, gate: ThrottleGate, ids: list[str]) -> None:
        self.sheet = StatsTable()
        self._client = client
        self._gate = gate
        self._ids = ids
        self._faults = ErrorClassifier(client)

    async def respond(self, method: str, raw: bytes) -> bytes:
        """The reply is valid JSON on one line, as a job's output needs, however it was sent."""
        flight, body = self._prepare(method, raw, streams=False)
        meter = self._meter(flight)

        async def send() -> object:
            return read_reply(await self._client.post(ROUTES[method].path, to_json(body)))

        attempt = self._faults.wrap(send, method, body["model"], probes=flight.is_bulk)
        with self._gate.admit(flight):
            async with until_deadline(flight.urgency, _AWAITED):
                reply = await self._gate.send(flight, attempt, meter)
            meter.replied(reply)
            self._gate.finished(flight, output_tokens(reply))
        return to_json(reply, inf_nan_mode="null")

    async def stream(self, method: str, raw: bytes) -> Steps:
        flight, body = self._prepare(method, raw, streams=True)
        num_choices = n if isinstance(n := body.get("n"), int) and n > 1 else 1
        meter = self._meter(flight)

        async def send() -> tuple[list[Json], Steps]:
            steps = self._client.stream(ROUTES[method].path, to_json(body), num_choices)
            return await anext(steps), steps

        with self._gate.admit(flight):
            async with until_deadline(flight.urgency, _AWAITED):
                chunks, steps = await self._gate.send(flight, send, meter)
            tokens = 0  # a chunk is about one, and few streams report their usage
            async with aclosing(steps):
                while chunks:
                    tokens += len(chunks)
                    meter.streamed(chunks)
                    yield chunks
                    async with until_deadline(flight.urgency, _AWAITED):
                        chunks = await anext(steps, [])
            self._gate.finished(flight, tokens)

    def _meter(self, flight: UpstreamRequest) -> UpstreamMeter:
        return UpstreamMeter(self.sheet.row(flight.urgency.tenant, flight.urgency.priority))

    def _prepare(self, method: str, raw: bytes, *, streams: bool) -> tuple[UpstreamRequest, Json]:
        fields = parse_json(raw)
        assert isinstance(fields, dict), "the server has read the model's name from it"
        unwanted = _OWN_FIELDS + (_STREAM_FIELDS if fields.get("stream") and not streams else ())
        body = {name: value for name, value in fields.items() if name not in unwanted}
        body["model"] = listed_id(body.get("model") or self._ids[0], self._ids)
        kind = method, body["model"]
        return UpstreamRequest(current_urgency(), kind, len(raw) / BYTES_A_TOKEN, streams), body


HEALTH_SECONDS = 3


def bind_upstream(
    url: str,
    api_key: str | None = None,
    *,
    name: str = "upstream",
    starvation_seconds: float = SchedulerPolicy.starvation_seconds,
    starvation_share: float = SchedulerPolicy.starvation_share,
) -> Application:
    """It has one replica, since one throttle must see all that the engine is sent."""
    bound: Deployment = deployment(
        Upstream,
        name=name,
        max_ongoing_requests=2 * LARGEST_SIZE,
        health_check_period_s=HEALTH_SECONDS,
    )
    arguments = UpstreamAddress.parse(url, api_key), starvation_seconds, starvation_share
    return Application(Deployment(Upstream, bound._settings, MODEL_TRAITS), arguments, {})


class Upstream:
    """Answers the server's calls as `Model` does."""

    async def __init__(  # type: ignore[misc]
        self, address: UpstreamAddress, starvation_seconds: float, starvation_share: float
    ) -> None:
        self._address = address
        self._client = UpstreamClient(address)
        self._ids = await self._client.models()
        throttle = Throttle(Starvation(starvation_seconds, starvation_share))
        self._relay = Relay(self._client, ThrottleGate(throttle), self._ids)
        self._first_listed = await asyncio.to_thread(_first_listed)

    async def check_health(self) -> None:
        await self._client.check(self._ids)

    async def _respond(self, method: str, raw: bytes) -> tuple[bytes, int]:
        return await self._relay.respond(method, raw), 0

    async def _stream(
        self, method: str, records: list[Any], as_events: bool, raw: bytes
    ) -> AsyncIterator[PlainItem]:
        if records:
            raise UpstreamError("the stream was lost with its replica, and cannot be taken up")
        dialect = dialect_at(ROUTES[method].path)
        async with aclosing(self._relay.stream(method, raw)) as steps:
            async for chunks in steps:
                yield PlainItem((dialect.encode(chunks) if as_events else chunks, None))

    def _stats(self) -> StatsSnapshot:
        return StatsSnapshot(self._relay.sheet.increments())

    def _metadata(self) -> Json:
        now = time.time()
        common = {
            "kind": None,
            "max_model_len": None,
            "description": f"upstream {self._address.root.partition('://')[2]}",
        }
        created = {id: self._first_listed.get(id, now) for id in self._ids}
        return {
            "models": [{"id": id, "created": at, **common} for id, at in created.items()],
            # Apart from the names of our own models, which may hide these.
            "claims": {f"the upstream model name {id!r}": self._address.root for id in self._ids},
        }


def _first_listed() -> dict[str, float]:
    """When each model of the replica that this one replaces appeared. Blocks.

    Of two upstreams that list one id, the earlier keeps it, so the time must outlast a replica.
    """
    context = get_replica_context()
    target = (
        current_table_cache()
        .fetch()
        .targets.get(DeploymentKey(context.app_name, context.deployment))
    )
    cards = target.metadata["models"] if target and target.metadata else []
    return {card["id"]: card["created"] for card in cards}
