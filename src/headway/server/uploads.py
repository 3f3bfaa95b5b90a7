"""Receives a file from a multipart form straight into the data folder."""

import asyncio
from contextlib import ExitStack
from typing import BinaryIO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from headway.exceptions import InvalidRequest
from headway.jobs.pace import Pacer
from headway.jobs.records import File, new_file_id
from headway.jobs.store import JobStore
from headway.protocols.openai.batches import UploadFields
from headway.protocols.parsing import parse_body
from headway.server.capacity import claim_of
from headway.server.exchange import pieces

MAX_FILE_BYTES = 4 * 2**30
MAX_OTHER_BYTES = 16 * 2**10
"""Of the form's other fields and its headers, together."""


async def receive_file(request: Request, store: JobStore, tenant: str, pace: Pacer) -> File:
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        raise InvalidRequest("send multipart/form-data, with the fields file and purpose")
    claim_of(request.scope).admit_transfer()
    id = new_file_id()
    await asyncio.to_thread(store.open)
    with ExitStack() as stack:
        form = _Form(options[b"boundary"], stack.enter_context(store.folder.writing(id)), pace)
        async for piece in pieces(request, MAX_FILE_BYTES):
            await asyncio.to_thread(form.feed, piece)
        file = form.finish(id, tenant)
        await asyncio.to_thread(stack.pop_all().close)  # it waits for the disk
    await asyncio.to_thread(store.add_file, file)
    return file


class _Form:
    def __init__(self, boundary: bytes, content: BinaryIO, pace: Pacer) -> None:
        self._boundary = boundary
        self._content = content
        self._pace = pace
        self._parser: MultipartParser | None = None
        self._filename: str | None = None
        self._fields: dict[str, bytes] = {}
        self._head = b""  # the current part's header values
        self._name = ""  # and its name
        self._other_bytes = 0
        self._is_whole = False

    def feed(self, piece: bytes) -> None:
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
            self._parser.write(piece)
        except FormParserError as error:
            raise InvalidRequest(f"the form is malformed: {error}") from None
        self._pace.yield_cpu()

    def finish(self, id: str, tenant: str) -> File:
        if not self._is_whole:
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
        self._is_whole = True

    def _counted(self, data: bytes) -> bytes:
        self._other_bytes += len(data)
        if self._other_bytes > MAX_OTHER_BYTES:
            raise InvalidRequest(
                f"a form may have {MAX_OTHER_BYTES >> 10} KiB beside its field named file", "file"
            )
        return data
