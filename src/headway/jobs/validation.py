"""Validates a batch's input file, and copies its requests into a spool."""

import struct
from collections.abc import Callable
from dataclasses import replace
from zlib import crc32

from pydantic_core import to_json

from headway.exceptions import InvalidRequest
from headway.hosting.handle import prompt_parts
from headway.jobs.folder import DataFolder
from headway.jobs.input import BadLine, read_requests, repeated
from headway.jobs.pace import Pacer
from headway.jobs.records import Batch, LinePosition, Problem
from headway.jobs.spool import SpooledLine, building
from headway.protocols.openai.errors import ErrorReply, ModelNotFound
from headway.scheduling.routing.affinity import hash_segments
from headway.validation.values import Json

MAX_PROBLEMS = 20
_STREAMING = ("stream", "stream_options")
"""Fields that are dropped, since a batch's replies are never streamed."""

FindModel = Callable[[str | None], str]
"""Maps a body's `model` to a served model's id. Raises `ModelNotFound`."""


class InvalidBatchInput(Exception):
    def __init__(self, bad_lines: list[BadLine]) -> None:
        self.problems = tuple(Problem(f.code, str(f), f.line, f.field) for f in bad_lines)


def validate(batch: Batch, folder: DataFolder, find_model: FindModel, pacer: Pacer) -> str | None:
    """Returns the model, if all lines have the same. Blocks, and raises `InvalidBatchInput`."""
    count, bad_lines, models = 0, list[BadLine](), set[str]()
    first_unserved: BadLine | None = None

    def route(position: LinePosition, body: Json | ErrorReply) -> SpooledLine | ErrorReply:
        """Returns the line to send, or the error with which it fails unsent."""
        nonlocal first_unserved
        if isinstance(body, ErrorReply):
            return body
        if not isinstance(asked := body.get("model"), str | None):
            return ErrorReply.of(InvalidRequest("model must be a string", "model"))
        try:
            models.add(model := find_model(asked))
        except ModelNotFound as error:
            fault = BadLine(position.number, "model_not_found", str(error), "body.model")
            first_unserved = first_unserved or fault
            return ErrorReply.of(error)
        whole = {name: value for name, value in body.items() if name not in _STREAMING}
        return SpooledLine(position, _prefix(model, body), model, to_json(whole | {"model": model}))

    with building(folder, batch.id) as spool:
        for request in read_requests(folder.content(batch.input_file_id), batch.endpoint):
            if isinstance(request, BadLine):
                bad_lines.append(request)
            else:
                count += 1
                position = LinePosition(batch.id, request.number, request.custom_id)
                if isinstance(line := route(position, request.body), ErrorReply):
                    spool.record(position.refused(line))
                    line = SpooledLine(position, b"", "", b"")
                if earlier := spool.add(line):
                    bad_lines.append(repeated(request.number, request.custom_id, earlier))
            if len(bad_lines) == MAX_PROBLEMS:
                break
            pacer.yield_cpu()
        if bad_lines:
            raise InvalidBatchInput(bad_lines)
        if first_unserved and not models:
            raise InvalidBatchInput([first_unserved])
        spool.tally = replace(spool.tally, total=count)
    return models.pop() if len(models) == 1 else None


def _prefix(model: str, body: Json) -> bytes:
    """A sort key that puts similar prompts together, so that they hit the prefix cache."""
    pieces = [each & 0xFFFF for each in hash_segments(prompt_parts(body))]
    return struct.pack(f"I{len(pieces)}H", crc32(model.encode()), *pieces)
