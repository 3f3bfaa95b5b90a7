"""`GET /metrics`."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headway.server.metrics.gathering import MetricsCollector, MetricsSnapshot


def metrics_route(source: MetricsCollector) -> Route:
    async def metrics(request: Request) -> Response:
        """Gives the figures of all deployments and jobs, for Prometheus."""
        accept = request.headers.get("accept", "")
        body, content_type = await asyncio.to_thread(_render, await source.snapshot(), accept)
        return Response(body, headers={"Content-Type": content_type})

    return Route("/metrics", metrics)


def _render(snapshot: MetricsSnapshot, accept: str) -> tuple[bytes, str]:
    from headway.server.metrics.prometheus import render  # slow to import, and few servers need it

    return render(snapshot, accept)
