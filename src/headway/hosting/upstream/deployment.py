"""The deployment that stands for an upstream engine, with all of its models."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from headway.deployments.graph.nodes import Application, Deployment, deployment
from headway.deployments.replica.context import get_replica_context
from headway.deployments.routing.table_cache import current_directory
from headway.deployments.specs import DeploymentKey
from headway.exceptions import UpstreamError
from headway.hosting.upstream.address import Address
from headway.hosting.upstream.client import UpstreamClient
from headway.hosting.upstream.gate import Gate
from headway.hosting.upstream.relay import Relay
from headway.protocols.parsing import Json
from headway.scheduling.starvation import Starvation
from headway.scheduling.tokens.limits import SchedulerPolicy
from headway.scheduling.upstream.saturation import LARGEST_SIZE
from headway.scheduling.upstream.throttle import Throttle
from headway.telemetry.stats import StatsSnapshot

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
    arguments = Address.parse(url, api_key), starvation_seconds, starvation_share
    return Application(bound, arguments, {})


class Upstream:
    """Answers the server's calls as `Model` does."""

    async def __init__(  # type: ignore[misc]
        self, address: Address, starvation_seconds: float, starvation_share: float
    ) -> None:
        self._address = address
        self._client = UpstreamClient(address)
        self._ids = await self._client.models()
        throttle = Throttle(Starvation(starvation_seconds, starvation_share))
        self._relay = Relay(self._client, Gate(throttle), self._ids)
        self._first_listed = await asyncio.to_thread(_first_listed)

    async def check_health(self) -> None:
        await self._client.check(self._ids)

    async def _respond(self, method: str, raw: bytes) -> tuple[bytes, int]:
        return await self._relay.respond(method, raw), 0

    async def _stream(
        self, method: str, notes: list[Any], raw: bytes
    ) -> AsyncIterator[tuple[list[Json], None]]:
        if notes:
            raise UpstreamError("the stream was lost with its replica, and cannot be taken up")
        async with aclosing(self._relay.stream(method, raw)) as steps:
            async for chunks in steps:
                yield chunks, None

    def _figures(self) -> StatsSnapshot:
        return StatsSnapshot(self._relay.sheet.news())

    def _card(self) -> Json:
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
        current_directory().fetch().targets.get(DeploymentKey(context.app_name, context.deployment))
    )
    cards = target.card.get("models", []) if target and target.card else []
    return {card["id"]: card["created"] for card in cards}
