"""The dashboard's paths and data. Only the page reads the data, so its shape may change."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from zlib import crc32

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

import headway
from headway.deployments.control.system_actors import call_control
from headway.deployments.replica.replica import Replica
from headway.deployments.routing.table_cache import RoutingTableCache
from headway.deployments.specs import RoutingTable
from headway.device.timeline import Timeline, read_timelines, tag_of
from headway.exceptions import InvalidRequest, RayError
from headway.hosting.catalogue import Catalogue, served_cards
from headway.jobs.records import Batch
from headway.jobs.service import JobService
from headway.runtime.refs import ObjectRef
from headway.server.replies import JsonResponse
from headway.server.routes.metrics import DeploymentMetrics, MetricsCollector
from headway.telemetry.stats import BUCKET_BOUNDS, Histogram
from headway.validation.values import Json

MAX_SECONDS = 60
"""The timeline's longest span."""
ANSWER_SECONDS = 1.0
CACHE_SECONDS = 0.9
"""All open pages share one collection of the metrics for this long."""
SECONDS_PER_REPLICA = 0.1
"""A collection polls every replica, so it is kept longer where there are many."""

_MEASURES = ("queue_wait", "first_token", "between_tokens", "duration")
_MAX_PROBLEMS = 2
_FOLDER = Path(__file__).parent
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # so the browser refuses to take any text for markup
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class DashboardRoutes:
    def __init__(
        self, table_cache: RoutingTableCache, jobs: JobService, metrics: MetricsCollector
    ) -> None:
        self._table_cache = table_cache
        self._catalogue = Catalogue(table_cache)
        self._jobs = jobs
        self._metrics = metrics
        self._load: Json = {}
        self._load_expires_at = 0.0
        self._load_lock = asyncio.Lock()
        self._run = secrets.token_hex(8)  # tells a page that the server has restarted

    def routes(self) -> list[Route]:
        return [
            Route("/dashboard", _page),
            Route("/dashboard/", _to_page),
            Route("/dashboard/static/{name}", _static_file),
            Route("/dashboard/data", self._data),
            Route("/dashboard/jobs/{batch_id}/cancel", self._cancel, methods=["POST"]),
        ]

    async def _cancel(self, request: Request) -> Response:
        batch = await self._jobs.cancel_for_admin(request.path_params["batch_id"])
        return JsonResponse(_job(batch), headers=_HEADERS)

    async def _data(self, request: Request) -> Response:
        """Includes only the last `seconds` of the devices' turns. The page keeps earlier ones."""
        seconds = _seconds(request.query_params.get("seconds", str(MAX_SECONDS)))
        load, timelines = await asyncio.gather(
            self._read_load(), gather_timelines(self._table_cache, seconds)
        )
        table = self._table_cache.table
        data = {
            "version": headway.__version__,
            "run": self._run,
            "now": time.monotonic(),
            "date": time.time(),
            "is_healthy": self._catalogue.is_healthy(),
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
            "jobs": list(map(_job, self._jobs.recent())),
            "older_jobs": self._jobs.num_older,
            "load": load,
        }
        return JsonResponse(data, headers=_HEADERS)

    async def _read_load(self) -> Json:
        async with self._load_lock:
            if time.monotonic() >= self._load_expires_at:
                snapshot = await self._metrics.snapshot()
                deployments, now = snapshot.deployments, time.monotonic()
                replicas = sum(each.replicas.total() for each in deployments)
                is_late = any(each.totals.unresponsive for each in deployments)
                self._load_expires_at = now + max(CACHE_SECONDS, SECONDS_PER_REPLICA * replicas)
                self._load = {
                    "at": now,
                    "is_complete": snapshot.is_fresh and not is_late,
                    "bounds": BUCKET_BOUNDS,
                    "queues": [row for each in deployments for row in _queues(each)],
                    "latencies": [row for each in deployments for row in _latencies(each)],
                }
        return self._load


async def _page(request: Request) -> Response:
    return _file_response(_FOLDER / "index.html")


async def _to_page(request: Request) -> Response:
    return RedirectResponse("../dashboard")  # relative, so that it works behind a proxy


async def _static_file(request: Request) -> Response:
    if path := _static_files().get(request.path_params["name"]):
        return _file_response(path)
    raise HTTPException(404)


@cache
def _static_files() -> dict[str, Path]:
    """A request only picks from these by name, which rules out path traversal."""
    return {path.name: path for path in (_FOLDER / "static").iterdir() if path.suffix in _TYPES}


def _file_response(path: Path) -> Response:
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (seconds := float(text)) <= MAX_SECONDS:
            return seconds
    problem = f"seconds must be a number from 0 to {MAX_SECONDS}; got {text!r:.60}"
    raise InvalidRequest(problem, "seconds")


async def gather_timelines(table_cache: RoutingTableCache, seconds: float) -> list[Timeline]:
    """On a cluster it asks one replica on each node, and leaves out those that are slow."""
    if not table_cache.backend.is_cluster:
        return read_timelines(table_cache.backend.scratch, seconds)

    async def read(replica: ObjectRef) -> list[Timeline]:
        with suppress(RayError, TimeoutError):
            call = call_control(replica, Replica.timelines, seconds)
            return await asyncio.wait_for(call, ANSWER_SECONDS)
        return []

    # Built-in replicas sort last and so are preferred, since users' code may block its event loop.
    targets = sorted(table_cache.table.targets.values(), key=lambda each: each.traits.is_built_in)
    by_node = {each.nodes[n]: actor for each in targets for n, actor in each.replicas.items()}
    answers = await asyncio.gather(*map(read, by_node.values()))
    # Nodes that share a machine share its devices.
    return list({(each.host, each.path): each for answer in answers for each in answer}.values())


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


def _upstream_models(table: RoutingTable) -> list[Json]:
    return [
        {"tag": tag_of(key.app, key.deployment), "id": id, "description": card["description"]}
        for id, (key, card) in served_cards(table).items()
        if card["kind"] is None
    ]


def _queues(deployment: DeploymentMetrics) -> Iterator[Json]:
    """A row for each tenant and class that has a request at the deployment now."""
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
    for labels, stats in deployment.totals.rows.items():
        for measure in _MEASURES:
            sums[labels.priority.name.lower(), measure] += getattr(stats, measure)
    tag = tag_of(deployment.app, deployment.name)
    for (priority, measure), histogram in sums.items():
        if any(histogram.counts):
            yield {"tag": tag, "priority": priority, "measure": measure, "counts": histogram.counts}


def _job(batch: Batch) -> Json:
    """In an operator's terms. The API's statuses hide a pause, and call failed jobs completed."""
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
    reasons = [problem.message for problem in batch.problems[:_MAX_PROBLEMS]]
    if len(batch.problems) > _MAX_PROBLEMS:
        reasons.append("other lines are at fault too")
    if batch.status == "expired":
        reasons.append(f"its window of {batch.completion_window} ended first")
    if error := batch.tally.first_error:
        reasons.append(f"first failure: {error}")
    return reasons
