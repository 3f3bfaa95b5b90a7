"""The routes of OpenAI's Files and Batches APIs."""

import asyncio
from collections.abc import Iterator

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from headway.jobs.pace import Pacer
from headway.jobs.records import Batch, File
from headway.jobs.service import JobService
from headway.jobs.store import ListPage
from headway.protocols.openai.batches import BatchBody, BatchesQuery, FilesQuery
from headway.protocols.parsing import parse_body, parse_json
from headway.server.callers import caller_of
from headway.server.capacity import claim_of
from headway.server.exchange import read_body
from headway.server.headers import UrgencyHeaders
from headway.server.replies import JsonResponse
from headway.server.uploads import receive_file

PREFIXES = ("/v1/files", "/v1/batches")
_MAX_BATCH_BODY_BYTES = 2**20


class BatchRoutes:
    def __init__(self, jobs: JobService) -> None:
        self._jobs = jobs
        self._store = jobs.store

    def routes(self) -> list[Route]:
        return [
            Route("/v1/files", self.upload, methods=["POST"]),
            Route("/v1/files", self.list_files),
            Route("/v1/files/{file_id}", self.get_file),
            Route("/v1/files/{file_id}", self.delete_file, methods=["DELETE"]),
            Route("/v1/files/{file_id}/content", self.content),
            Route("/v1/batches", self.create_batch, methods=["POST"]),
            Route("/v1/batches", self.list_batches),
            Route("/v1/batches/{batch_id}", self.get_batch),
            Route("/v1/batches/{batch_id}/cancel", self.cancel_batch, methods=["POST"]),
        ]

    async def upload(self, request: Request) -> Response:
        """Stores a file, from a form with the fields file and purpose."""
        file = await receive_file(request, self._store, _tenant(request), self._jobs.pace())
        return JsonResponse(file.render())

    async def list_files(self, request: Request) -> Response:
        """Lists files, the newest first. Takes after, limit, order and purpose."""
        query = parse_body(FilesQuery, dict(request.query_params))
        return _listing(await asyncio.to_thread(self._store.files, _tenant(request), query))

    async def get_file(self, request: Request) -> Response:
        """Describes a file."""
        file = await asyncio.to_thread(
            self._store.file, request.path_params["file_id"], _tenant(request)
        )
        return JsonResponse(file.render())

    async def delete_file(self, request: Request) -> Response:
        """Deletes a file. A batch that has it as its input goes on."""
        id = request.path_params["file_id"]
        await asyncio.to_thread(self._store.delete_file, id, _tenant(request))
        return JsonResponse({"id": id, "object": "file", "deleted": True})

    async def content(self, request: Request) -> Response:
        """Gives a file's bytes."""
        id = request.path_params["file_id"]
        claim_of(request.scope).admit_transfer()
        file, content = await asyncio.to_thread(self._store.open_content, id, _tenant(request))
        return StreamingResponse(
            _paced(content, self._jobs.pace()),
            headers={"Content-Length": str(file.bytes), "X-Content-Type-Options": "nosniff"},
            media_type="application/octet-stream",
        )

    async def create_batch(self, request: Request) -> Response:
        """Starts a job that answers each line of an uploaded file, at bulk priority."""
        urgency = UrgencyHeaders.parse(request.scope).urgency(None)
        body = parse_body(BatchBody, parse_json(await read_body(request, _MAX_BATCH_BODY_BYTES)))
        return JsonResponse((await self._jobs.create(body, urgency)).render())

    async def list_batches(self, request: Request) -> Response:
        """Lists batches, the newest first. Takes after and limit."""
        query = parse_body(BatchesQuery, dict(request.query_params))
        return _listing(await self._jobs.batches(_tenant(request), query))

    async def get_batch(self, request: Request) -> Response:
        """Describes a batch and its progress."""
        batch = await self._jobs.batch(request.path_params["batch_id"], _tenant(request))
        return JsonResponse(batch.render())

    async def cancel_batch(self, request: Request) -> Response:
        """Stops a batch. What has been answered goes to its output file."""
        batch = await self._jobs.cancel(request.path_params["batch_id"], _tenant(request))
        return JsonResponse(batch.render())


def _tenant(request: Request) -> str:
    return caller_of(request.scope).tenant


def _listing(page: ListPage[File] | ListPage[Batch]) -> Response:
    data = [each.render() for each in page.items]
    ids = [each["id"] for each in data] or [None]
    ends = {"first_id": ids[0], "last_id": ids[-1], "has_more": page.has_more}
    return JsonResponse({"object": "list", "data": data, **ends})


def _paced(content: Iterator[bytes], pace: Pacer) -> Iterator[bytes]:
    for piece in content:
        yield piece
        pace.yield_cpu()
