"""What `/dashboard/data` answers. Only the page reads it, so its shape is no promise."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from zlib import crc32

import headway
from headway.deployments.control.system_actors import control
from headway.deployments.routing.table_cache import RoutingTableCache
from headway.deployments.specs import RoutingTable
from headway.device.timeline import Timeline, read_timelines, tag_of
from headway.exceptions import RayError
from headway.hosting.catalogue import Catalogue, served_cards
from headway.jobs.records import Batch
from headway.jobs.service import JobService
from headway.protocols.parsing import Json
from headway.runtime.refs import ObjectRef
from headway.server.routes.metrics import DeploymentMetrics, MetricsCollector
from headway.telemetry.stats import BUCKET_BOUNDS, Histogram

ANSWER_SECONDS = 1.0


async def gather_timelines(directory: RoutingTableCache, seconds: float) -> list[Timeline]:
    """On a cluster it asks one replica on each node, and leaves out those that are slow."""
    if not directory.backend.is_cluster:
        return read_timelines(directory.backend.scratch, seconds)
    answers = await asyncio.gather(*(_ask(each, seconds) for each in _envoys(directory.table)))
    # Nodes that share a machine share its devices.
    return list({(each.host, each.path): each for answer in answers for each in answer}.values())


def _envoys(table: RoutingTable) -> list[ObjectRef]:
    """A model's replica where there is one, since users' code may block its event loop."""
    targets = sorted(table.targets.values(), key=lambda each: each.traits.is_built_in)
    by_node = {each.nodes[n]: actor for each in targets for n, actor in each.replicas.items()}
    return list(by_node.values())


async def _ask(replica: ObjectRef, seconds: float) -> list[Timeline]:
    timelines: list[Timeline] = []
    with suppress(RayError, TimeoutError):
        timelines = await asyncio.wait_for(control(replica, "timelines", seconds), ANSWER_SECONDS)
    return timelines


_MOST_PROBLEMS = 2


def describe_job(batch: Batch) -> Json:
    metadata, tally = batch.metadata or {}, batch.tally
    return {
        "id": batch.id,
        "name": metadata.get("name") or metadata.get("description") or batch.input_filename,
        "tenant": batch.tenant,
        "model": batch.model,
        "state": _state(batch),
        "reasons": _reasons(batch),
        "can_cancel": batch.status in ("validating", "in_progress"),
        "created_at": batch.created_at,
        "ended_at": batch.ended_at,
        "total": tally.total,
        "completed": tally.completed,
        "failed": tally.failed - tally.unanswered,
        "unanswered": tally.unanswered,
    }


def _state(batch: Batch) -> str:
    if batch.status == "completed" and batch.tally.failed:
        return "partly failed" if batch.tally.completed else "failed"
    if batch.problems and not batch.has_ended and batch.status != "cancelling":
        return "paused"
    return batch.status.replace("_", " ")


def _reasons(batch: Batch) -> list[str]:
    reasons = [problem.message for problem in batch.problems[:_MOST_PROBLEMS]]
    if len(batch.problems) > _MOST_PROBLEMS:
        reasons.append("other lines are at fault too")
    if batch.status == "expired":
        reasons.append(f"its window of {batch.completion_window} ended first")
    if error := batch.tally.first_error:
        reasons.append(f"first failure: {error}")
    return reasons


FRESH_SECONDS = 0.9
"""All open pages share a reading for this long."""
SECONDS_PER_REPLICA = 0.1
"""A reading asks every replica, so it is kept longer where there are many."""

_MEASURES = ("queue_wait", "first_token", "between_tokens", "duration")


class Load:
    def __init__(self, metrics: MetricsCollector) -> None:
        self._metrics = metrics
        self._reading: Json = {}
        self._stale_at = 0.0
        self._lock = asyncio.Lock()

    async def read(self) -> Json:
        async with self._lock:
            if time.monotonic() >= self._stale_at:
                snapshot = await self._metrics.snapshot()
                deployments, now = snapshot.deployments, time.monotonic()
                replicas = sum(each.replicas.total() for each in deployments)
                self._stale_at = now + max(FRESH_SECONDS, SECONDS_PER_REPLICA * replicas)
                self._reading = {
                    "at": now,
                    "is_complete": snapshot.is_fresh
                    and not any(each.totals.unresponsive for each in deployments),
                    "bounds": BUCKET_BOUNDS,
                    "queues": [row for each in deployments for row in _queues(each)],
                    "latencies": [row for each in deployments for row in _latencies(each)],
                }
        return self._reading


def _queues(deployment: DeploymentMetrics) -> Iterator[Json]:
    """Only those of the tenants and classes that have a request there now."""
    totals = deployment.totals
    for labels in totals.queued + totals.running:
        yield {
            "tag": tag_of(deployment.app, deployment.name),
            "tenant": labels.tenant,
            "priority": labels.priority.name.lower(),
            "waiting": totals.queued[labels],
            "running": totals.running[labels],
        }


def _latencies(deployment: DeploymentMetrics) -> Iterator[Json]:
    """The buckets' counts since the start, of all tenants together."""
    sums = defaultdict[tuple[str, str], Histogram](Histogram)
    for labels, figures in deployment.totals.rows.items():
        for measure in _MEASURES:
            sums[labels.priority.name.lower(), measure] += getattr(figures, measure)
    tag = tag_of(deployment.app, deployment.name)
    for (priority, measure), histogram in sums.items():
        if any(histogram.counts):
            yield {"tag": tag, "priority": priority, "measure": measure, "counts": histogram.counts}


class Overview:
    def __init__(
        self, directory: RoutingTableCache, jobs: JobService, metrics: MetricsCollector
    ) -> None:
        self._directory = directory
        self._catalogue = Catalogue(directory)
        self._jobs = jobs
        self._load = Load(metrics)
        self._run = secrets.token_hex(8)  # by which a page knows that the server has restarted

    async def read(self, seconds: float) -> Json:
        """Has the devices' turns of the last `seconds`. The page keeps the earlier ones."""
        load, timelines = await asyncio.gather(
            self._load.read(), gather_timelines(self._directory, seconds)
        )
        table = self._directory.table
        return {
            "version": headway.__version__,
            "run": self._run,
            "now": time.monotonic(),
            "date": time.time(),
            "is_healthy": self._catalogue.is_able(),
            "problem": table.status["problem"],
            "deaths": table.status["deaths"],
            "apps": [
                {"name": name, "route": each.style and each.route_prefix, "flow": each.flow}
                for name, each in table.entrypoints.items()
            ],
            "deployments": [
                each | {"tag": tag_of(each["app"], each["name"])}
                for each in table.status["deployments"]
            ],
            "models": [model.listing() for model in self._catalogue.models.values()],
            "upstream_models": _upstream_models(table),
            "devices": list(map(_device, timelines)),
            "jobs": list(map(describe_job, self._jobs.recent())),
            "older_jobs": self._jobs.num_older,
            "load": load,
        }


def _upstream_models(table: RoutingTable) -> list[Json]:
    return [
        {"tag": tag_of(key.app, key.deployment), "id": id, "description": card["description"]}
        for id, (key, card) in served_cards(table).items()
        if card["kind"] is None
    ]


def _device(timeline: Timeline) -> Json:
    return {
        "id": crc32(ascii((timeline.host, timeline.path)).encode()),
        "host": timeline.host,
        "name": timeline.device,
        "now": timeline.now,
        "known_from": timeline.known_from,
        "tags": timeline.tags,
        "turns": timeline.turns,
    }
