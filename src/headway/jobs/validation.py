"""Validates a batch's input file, and copies its requests into a spool."""

import struct
from collections.abc import Callable
from dataclasses import replace
from zlib import crc32

from pydantic_core import to_json

from headway.exceptions import InvalidRequest
from headway.hosting.handle import prompt_parts
from headway.jobs.folder import DataFolder
from headway.jobs.input import BadLine, InputLine, read_requests, repeated
from headway.jobs.pace import Pacer
from headway.jobs.records import Batch, Problem
from headway.jobs.results import LinePosition
from headway.jobs.spool import SpoolBuilder, SpooledLine, building
from headway.protocols.openai.errors import ErrorReply, ModelNotFound
from headway.protocols.parsing import Json
from headway.scheduling.routing.affinity import hash_segments

MAX_PROBLEMS = 20

FindModel = Callable[[str | None], str]
"""Maps a body's `model` to a served model's id. Raises `ModelNotFound`."""


class InvalidBatchInput(Exception):
    def __init__(self, bad_lines: list[BadLine]) -> None:
        self.problems = tuple(Problem(f.code, str(f), f.line, f.field) for f in bad_lines)


def validate(batch: Batch, folder: DataFolder, find_model: FindModel, pacer: Pacer) -> str | None:
    """Returns the model, if all lines have the same. Blocks, and raises `InvalidBatchInput`."""
    with building(folder, batch.id) as spool:
        validator = _Validator(batch.id, spool, find_model)
        for request in read_requests(folder.content(batch.input_file_id), batch.endpoint):
            validator.add(request)
            if len(validator.bad_lines) == MAX_PROBLEMS:
                break
            pacer.yield_cpu()
        if not validator.bad_lines and not validator.models and validator.first_unserved:
            raise InvalidBatchInput([validator.first_unserved])
        if validator.bad_lines:
            raise InvalidBatchInput(validator.bad_lines)
        spool.tally = replace(spool.tally, total=validator.count)
    return validator.models.pop() if len(validator.models) == 1 else None


class _Validator:
    def __init__(self, batch_id: str, spool: SpoolBuilder, find_model: FindModel) -> None:
        self.count = 0
        self.bad_lines: list[BadLine] = []
        self.models: set[str] = set()
        self.first_unserved: BadLine | None = None
        self._batch_id = batch_id
        self._spool = spool
        self._find_model = find_model

    def add(self, request: InputLine | BadLine) -> None:
        if isinstance(request, BadLine):
            self.bad_lines.append(request)
            return
        self.count += 1
        position = LinePosition(self._batch_id, request.number, request.custom_id)
        line = (
            request.body
            if isinstance(request.body, ErrorReply)
            else self._line(position, request.body)
        )
        if isinstance(line, ErrorReply):
            self._spool.record(position.refused(line))
            line = SpooledLine(position, b"", "", b"")
        if earlier := self._spool.add(line):
            self.bad_lines.append(repeated(request.number, request.custom_id, earlier))

    def _line(self, position: LinePosition, body: Json) -> SpooledLine | ErrorReply:
        if not isinstance(asked := body.get("model"), str | None):
            return ErrorReply.of(InvalidRequest("model must be a string", "model"))
        try:
            model = self._find_model(asked)
        except ModelNotFound as error:
            fault = BadLine(position.number, "model_not_found", str(error), "body.model")
            self.first_unserved = self.first_unserved or fault
            return ErrorReply.of(error)
        self.models.add(model)
        whole = {name: value for name, value in body.items() if name not in _STREAMING}
        return SpooledLine(position, _prefix(model, body), model, to_json(whole | {"model": model}))


_STREAMING = ("stream", "stream_options")
"""Fields that are dropped, since a batch's replies are never streamed."""


def _prefix(model: str, body: Json) -> bytes:
    """A sort key that puts similar prompts together, so that they hit the prefix cache."""
    pieces = [each & 0xFFFF for each in hash_segments(prompt_parts(body))]
    return struct.pack(f"I{len(pieces)}H", crc32(model.encode()), *pieces)
