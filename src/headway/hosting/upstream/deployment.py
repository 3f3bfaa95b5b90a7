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
from headway.hosting.upstream.gate import ThrottleGate
from headway.hosting.upstream.replies import read_reply
from headway.hosting.upstream.retries import ErrorClassifier
from headway.protocols.billing_header import without_billing_header
from headway.protocols.dialects import dialect_at
from headway.protocols.openai.responses.state import refuse_references
from headway.protocols.parsing import parse_json
from headway.protocols.routes import ROUTES
from headway.runtime.routing import PlainItem
from headway.scheduling.starvation import Starvation
from headway.scheduling.tokens.limits import SchedulerPolicy
from headway.scheduling.upstream.limits import LARGEST_SIZE, UpstreamRequest
from headway.scheduling.upstream.throttle import Throttle
from headway.telemetry.stats import StatsSnapshot
from headway.urgency import current_urgency
from headway.validation.values import Json

HEALTH_SECONDS = 3
BYTES_PER_TOKEN = 4
"""Estimates a prompt's length, without a tokenizer."""
_OWN_FIELDS = ("priority", "service_tier")
_STREAM_FIELDS = ("stream", "stream_options")
_AWAITED = "the upstream had answered"


def bind_upstream(
    url: str,
    api_key: str | None = None,
    *,
    name: str = "upstream",
    starvation_seconds: float = SchedulerPolicy.starvation_seconds,
    starvation_share: float = SchedulerPolicy.starvation_share,
) -> Application:
    """The deployment has one replica, since one throttle must see all that the engine is sent."""
    bound: Deployment = deployment(
        Upstream,
        name=name,
        max_ongoing_requests=2 * LARGEST_SIZE,
        health_check_period_s=HEALTH_SECONDS,
    )
    arguments = UpstreamAddress.parse(url, api_key), starvation_seconds, starvation_share
    return Application(Deployment(Upstream, bound._settings, MODEL_TRAITS), arguments, {})


class Upstream:
    """Takes the same calls as `Model`, and proxies them to the engine through a throttle."""

    async def __init__(  # type: ignore[misc]
        self, address: UpstreamAddress, starvation_seconds: float, starvation_share: float
    ) -> None:
        from headway.hosting.upstream.chat_fallback import ChatFallback  # slow to load

        self._address = address
        self._client = UpstreamClient(address)
        self._ids = await self._client.models()
        self._gate = ThrottleGate(Throttle(Starvation(starvation_seconds, starvation_share)))
        self._fallback = ChatFallback(ErrorClassifier(self._client))
        self._first_listed = await asyncio.to_thread(_first_listed)

    async def check_health(self) -> None:
        await self._client.check(self._ids)

    async def _respond(self, method: str, raw: bytes) -> tuple[bytes, int]:
        """The reply is valid JSON on one line, as a job's output needs, however it was sent."""
        request, body = self._prepare(method, raw, streams=False)
        attempt = self._fallback.wrap(self._post, method, body, probes=request.is_bulk)
        with self._gate.admit(request) as meter:
            async with until_deadline(request.urgency, _AWAITED):
                reply, adapter = await self._gate.send(request, attempt, meter)
            meter.replied(reply)
        return to_json(adapter.whole(reply), inf_nan_mode="null"), 0

    async def _stream(
        self, method: str, records: list[Any], as_events: bool, raw: bytes
    ) -> AsyncIterator[PlainItem]:
        if records:
            raise UpstreamError("the stream was lost with its replica, and cannot be taken up")
        request, body = self._prepare(method, raw, streams=True)
        dialect = dialect_at(ROUTES[method].path)
        attempt = self._fallback.wrap(self._open_stream, method, body, probes=False)
        with self._gate.admit(request) as meter:
            async with until_deadline(request.urgency, _AWAITED):
                (chunks, steps), adapter = await self._gate.send(request, attempt, meter)
            async with aclosing(steps):
                while True:
                    meter.streamed(chunks)
                    if events := adapter.events(chunks):
                        yield PlainItem((dialect.encode(events) if as_events else events, None))
                    if not chunks:
                        return
                    async with until_deadline(request.urgency, _AWAITED):
                        chunks = await anext(steps, [])

    async def _post(self, method: str, body: Json) -> object:
        return read_reply(await self._client.post(ROUTES[method].path, to_json(body)))

    async def _open_stream(
        self, method: str, body: Json
    ) -> tuple[list[Json], AsyncGenerator[list[Json], None]]:
        """The first chunks, and the steps after them."""
        n = body.get("n_cmpl", body.get("n")) if method == "infill" else body.get("n")
        num_choices = n if isinstance(n, int) and n > 1 else 1
        if method == "infill" and isinstance(kept := body.get("response_fields"), list) and kept:
            body = body | {"response_fields": [*kept, "index", "stop"]}  # which show its end
        steps = self._client.stream(ROUTES[method].path, to_json(body), num_choices)
        return await anext(steps), steps

    def _stats(self) -> StatsSnapshot:
        return StatsSnapshot(self._gate.stats.increments())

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
            # Worded unlike our own models' claims, so those hide these names rather than clash.
            "claims": {f"the upstream model name {id!r}": self._address.root for id in self._ids},
        }

    def _prepare(self, method: str, raw: bytes, *, streams: bool) -> tuple[UpstreamRequest, Json]:
        """The body to send on has the engine's spelling of the model, and no field of Headway's."""
        fields, urgency = parse_json(raw), current_urgency()
        assert isinstance(fields, dict), "the server has read the model's name from it"
        fields = without_billing_header(fields)
        unwanted = _OWN_FIELDS + (_STREAM_FIELDS if fields.get("stream") and not streams else ())
        body = {name: value for name, value in fields.items() if name not in unwanted}
        if method == "responses":
            refuse_references(body)
            body["store"] = False  # some engines store unless they are told not to
        model = body["model"] = listed_id(body.get("model") or self._ids[0], self._ids)
        return UpstreamRequest(urgency, (method, model), len(raw) / BYTES_PER_TOKEN, streams), body


def _first_listed() -> dict[str, float]:
    """When each model first appeared, according to the replica that this one replaces. Blocks.

    Of two upstreams that list one id, the earlier keeps it, so the time must outlast a replica.
    """
    context = get_replica_context()
    key = DeploymentKey(context.app_name, context.deployment)
    target = current_table_cache().fetch().targets.get(key)
    cards = target.metadata["models"] if target and target.metadata else []
    return {card["id"]: card["created"] for card in cards}
