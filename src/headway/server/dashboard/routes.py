"""The dashboard's paths."""

from functools import cache
from math import nan
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from headway.deployments.routing.table_cache import RoutingTableCache
from headway.exceptions import InvalidRequest
from headway.jobs.service import JobService
from headway.server.dashboard.data import DashboardData, describe_job
from headway.server.replies import JsonResponse
from headway.server.routes.metrics import MetricsCollector

MAX_SECONDS = 60
"""The timeline's longest span."""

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


def dashboard_routes(
    table_cache: RoutingTableCache, jobs: JobService, metrics: MetricsCollector
) -> list[Route]:
    dashboard_data = DashboardData(table_cache, jobs, metrics)

    async def page(request: Request) -> Response:
        return _file_response(_FOLDER / "index.html")

    async def to_page(request: Request) -> Response:
        return RedirectResponse("../dashboard")  # relative, so that it works behind a proxy

    async def static(request: Request) -> Response:
        if path := _static_files().get(request.path_params["name"]):
            return _file_response(path)
        raise HTTPException(404)

    async def data(request: Request) -> Response:
        seconds = _seconds(request.query_params.get("seconds", str(MAX_SECONDS)))
        return JsonResponse(await dashboard_data.read(seconds), headers=_HEADERS)

    async def cancel(request: Request) -> Response:
        batch = await jobs.cancel_for_admin(request.path_params["batch_id"])
        return JsonResponse(describe_job(batch), headers=_HEADERS)

    return [
        Route("/dashboard", page),
        Route("/dashboard/", to_page),
        Route("/dashboard/static/{name}", static),
        Route("/dashboard/data", data),
        Route("/dashboard/jobs/{batch_id}/cancel", cancel, methods=["POST"]),
    ]


@cache
def _static_files() -> dict[str, Path]:
    """A request only picks from these by name, which rules out path traversal."""
    return {path.name: path for path in (_FOLDER / "static").iterdir() if path.suffix in _TYPES}


def _file_response(path: Path) -> Response:
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = nan
    if not 0 <= seconds <= MAX_SECONDS:
        raise InvalidRequest(
            f"seconds must be a number from 0 to {MAX_SECONDS}; got {text!r:.60}", "seconds"
        )
    return seconds
