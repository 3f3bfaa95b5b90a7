"""The routes of all served models and apps, as an ASGI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from headway.deployments.routing.table_cache import RoutingTableCache
from headway.exceptions import RaySystemError
from headway.hosting.catalogue import Catalogue
from headway.jobs.service import JobService
from headway.jobs.store import JobStore
from headway.protocols.openai.errors import ErrorReply
from headway.protocols.routes import ROUTES
from headway.runtime.api import cluster_status
from headway.server.dashboard.routes import DashboardRoutes
from headway.server.keys import ApiKeys
from headway.server.middleware.auth import RequireKey
from headway.server.replies import ERROR_HANDLERS, JsonResponse, error_response
from headway.server.responses.store import ResponseStore
from headway.server.routes.apps import AppRoute
from headway.server.routes.batches import BatchRoutes
from headway.server.routes.metrics import MetricsCollector, MetricsSnapshot
from headway.server.routes.models import ModelEndpoint
from headway.server.routes.responses import ResponseRoutes
from headway.server.transport.websocket import TAKES_WEBSOCKET

MAX_QUEUED = 1024
"""The most requests that wait for one deployment, beyond those that its replicas have."""
HEAD_NODE_SECONDS = 5


def create_app(
    table_cache: RoutingTableCache, store: JobStore, *, keys: ApiKeys | None = None
) -> Starlette:
    """The application serves whatever is in the routing table at the time of each request."""
    jobs = JobService(store, table_cache)
    responses = ResponseStore(store)
    catalogue = Catalogue(table_cache)
    apps = AppRoute(catalogue)
    collector = MetricsCollector(table_cache, jobs)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[dict[str, object]]:
        async with jobs.running(), responses.running():
            yield {TAKES_WEBSOCKET: apps.takes_websocket}

    async def list_models(request: Request) -> Response:
        """Lists the served models."""
        listings = [model.listing() for model in catalogue.models.values()]
        return JsonResponse({"object": "list", "data": listings})

    async def get_model(request: Request) -> Response:
        """Describes one served model."""
        return JsonResponse(catalogue.model(request.path_params["model"]).listing())

    async def health(request: Request) -> Response:
        """Answers 200 while every deployment can answer, and else 503. Needs no key."""
        problem = catalogue.status["problem"]
        if catalogue.is_healthy() and not problem:
            return JsonResponse({"status": "ok"})
        reply = ErrorReply(503, f"{problem or 'a deployment has no ready replica'}; see /status")
        return error_response(request.scope, reply)

    async def is_listening(request: Request) -> Response:
        return PlainTextResponse("success")

    async def prefixes(request: Request) -> Response:
        served = table_cache.table.entrypoints.items()
        return JsonResponse({app.route_prefix: name for name, app in served if app.route_prefix})

    async def status(request: Request) -> Response:
        """Lists the deployments and their replicas, and describes the cluster."""
        cluster = None
        with suppress(RaySystemError, TimeoutError):  # replicas go on without the head node
            cluster = await asyncio.wait_for(asyncio.to_thread(cluster_status), HEAD_NODE_SECONDS)
        return JsonResponse(catalogue.status | {"cluster": cluster})

    async def metrics(request: Request) -> Response:
        """Gives the figures of all deployments and jobs, for Prometheus."""
        snapshot, accept = await collector.snapshot(), request.headers.get("accept", "")
        body, content_type = await asyncio.to_thread(_render_metrics, snapshot, accept)
        return Response(body, headers={"Content-Type": content_type})

    async def openapi(request: Request) -> Response:
        return JsonResponse(document())

    @cache
    def document() -> object:
        from headway.server.routes.openapi import openapi_document  # imports the engines' types

        return openapi_document(routes, needs_key=keys is not None)

    routes = [
        *(
            Route(route.path, ModelEndpoint(method, catalogue, responses), methods=["POST"])
            for method, route in ROUTES.items()
        ),
        *ResponseRoutes(responses).routes(),
        Route("/v1/models", list_models),
        Route("/v1/models/{model:path}", get_model),
        *BatchRoutes(jobs).routes(),
        Route("/health", health),
        Route("/status", status),
        Route("/metrics", metrics),
    ]
    dashboard = DashboardRoutes(table_cache, jobs, collector).routes()
    as_in_ray = [Route("/-/healthz", is_listening), Route("/-/routes", prefixes)]
    return Starlette(
        routes=[apps, *routes, Route("/openapi.json", openapi), *dashboard, *as_in_ray],
        middleware=[] if keys is None else [Middleware(RequireKey, keys)],
        exception_handlers=ERROR_HANDLERS,
        lifespan=lifespan,
    )


def _render_metrics(snapshot: MetricsSnapshot, accept: str) -> tuple[bytes, str]:
    from headway.server.routes.prometheus import render  # slow to import, and few servers need it

    return render(snapshot, accept)
