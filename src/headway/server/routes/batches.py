"""The routes of OpenAI's Files and Batches APIs."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack
from typing import BinaryIO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from headway.exceptions import InvalidRequest
from headway.jobs.pace import Pacer
from headway.jobs.records import Batch, File, new_file_id
from headway.jobs.service import JobService
from headway.jobs.store import ListPage
from headway.protocols.openai.batches import BatchBody, BatchesQuery, FilesQuery, UploadFields
from headway.protocols.parsing import parse_body, parse_json
from headway.server.keys import principal_of
from headway.server.replies import JsonResponse, list_response
from headway.server.request import UrgencyHeaders, read_body, stream_body
from headway.server.transport.capacity import reservation_of

PREFIXES = ("/v1/files", "/v1/batches")
MAX_FILE_BYTES = 4 * 2**30
MAX_OTHER_BYTES = 16 * 2**10
"""The limit on an upload form's headers and its other fields, together."""
_MAX_BATCH_BODY_BYTES = 2**20


class BatchRoutes:
    """The handlers' docstrings are their summaries in the OpenAPI document."""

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
        kind, options = parse_options_header(request.headers.get("content-type"))
        if kind != b"multipart/form-data" or not options.get(b"boundary"):
            raise InvalidRequest("send multipart/form-data, with the fields file and purpose")
        reservation_of(request.scope).admit_transfer()
        id = new_file_id()
        await asyncio.to_thread(self._store.open)
        with ExitStack() as stack:
            content = stack.enter_context(self._store.folder.writing(id))
            form = _UploadForm(options[b"boundary"], content, self._jobs.pacer())
            async for chunk in stream_body(request, MAX_FILE_BYTES):
                await asyncio.to_thread(form.feed, chunk)
            file = form.finish(id, _tenant(request))
            await asyncio.to_thread(stack.pop_all().close)  # closing waits for the disk
        await asyncio.to_thread(self._store.add_file, file)
        return JsonResponse(file.render())

    async def list_files(self, request: Request) -> Response:
        """Lists files, the newest first. Takes after, limit, order and purpose."""
        query = parse_body(FilesQuery, dict(request.query_params))
        return _listing(await asyncio.to_thread(self._store.files, _tenant(request), query))

    async def get_file(self, request: Request) -> Response:
        """Describes a file."""
        id = request.path_params["file_id"]
        file = await asyncio.to_thread(self._store.file, id, _tenant(request))
        return JsonResponse(file.render())

    async def delete_file(self, request: Request) -> Response:
        """Deletes a file. A batch that has it as its input goes on."""
        id = request.path_params["file_id"]
        await asyncio.to_thread(self._store.delete_file, id, _tenant(request))
        return JsonResponse({"id": id, "object": "file", "deleted": True})

    async def content(self, request: Request) -> Response:
        """Gives a file's bytes."""
        id = request.path_params["file_id"]
        reservation_of(request.scope).admit_transfer()
        file, content = await asyncio.to_thread(self._store.open_content, id, _tenant(request))
        return StreamingResponse(
            _paced(content, self._jobs.pacer()),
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
    return principal_of(request.scope).tenant


def _listing(page: ListPage[File] | ListPage[Batch]) -> Response:
    return list_response([each.render() for each in page.items], page.has_more)


def _paced(content: Iterator[bytes], pace: Pacer) -> Iterator[bytes]:
    for chunk in content:
        yield chunk
        pace.yield_cpu()


class _UploadForm:
    """Parses a multipart form as it arrives, and writes its file straight to `content`."""

    def __init__(self, boundary: bytes, content: BinaryIO, pace: Pacer) -> None:
        self._boundary = boundary
        self._content = content
        self._pace = pace
        self._parser: MultipartParser | None = None  # made in `feed`: it may refuse the boundary
        self._filename: str | None = None
        self._fields: dict[str, bytes] = {}
        self._head = b""  # the current part's header values
        self._name = ""  # the current part's field name
        self._other_bytes = 0
        self._is_complete = False

    def feed(self, chunk: bytes) -> None:
        try:
            self._parser = self._parser or MultipartParser(
                self._boundary,
                {
                    "on_header_value": self._on_header,
                    "on_header_end": self._on_header_end,
                    "on_part_data": self._on_data,
                    "on_part_end": self._on_part_end,
                    "on_end": self._on_end,
                },
            )
            self._parser.write(chunk)
        except FormParserError as error:
            raise InvalidRequest(f"the form is malformed: {error}") from None
        self._pace.yield_cpu()

    def finish(self, id: str, tenant: str) -> File:
        if not self._is_complete:
            raise InvalidRequest("the form ends before its last boundary")
        if self._filename is None:
            raise InvalidRequest("file is required", "file")
        texts = {name: value.decode(errors="replace") for name, value in self._fields.items()}
        fields = parse_body(UploadFields, texts)
        return File(
            id=id,
            tenant=tenant,
            filename=self._filename,
            purpose=fields.purpose,
            bytes=self._content.tell(),
            lifetime=fields.lifetime,
        )

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._head += self._counted(data[start:end])

    def _on_header_end(self) -> None:
        (kind, options), self._head = parse_options_header(self._counted(self._head + b" ")), b""
        if kind.strip() != b"form-data":
            return
        self._name = options.get(b"name", b"").decode(errors="replace")
        if self._name == "file":
            if self._filename is not None:
                raise InvalidRequest("send one file at a time", "file")
            self._filename = options.get(b"filename", b"upload").decode(errors="replace")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self._content.write(memoryview(data)[start:end])
        else:
            value = self._counted(data[start:end])
            self._fields[self._name] = self._fields.get(self._name, b"") + value

    def _on_part_end(self) -> None:
        self._name = ""
        self._counted(b"--")

    def _on_end(self) -> None:
        self._is_complete = True

    def _counted(self, data: bytes) -> bytes:
        self._other_bytes += len(data)
        if self._other_bytes > MAX_OTHER_BYTES:
            raise InvalidRequest(
                f"a form may have {MAX_OTHER_BYTES >> 10} KiB beside its field named file", "file"
            )
        return data
