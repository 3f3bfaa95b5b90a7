"""The two kinds of input: OpenAI's requests, and records with a template. Both check the whole
file when they are made, so that a fault shows before a model loads."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from pydantic_core import to_json

from headway.client.batch.records import JsonRecords, PromptTemplate, record_lines
from headway.client.batch.tables import TableRecords
from headway.exceptions import InvalidRequest
from headway.jobs.input import MAX_ID_LENGTH, MAX_LINES, BadLine, read_requests, repeated
from headway.protocols.routes import EMBEDDER, ROUTES
from headway.validation.values import Json

_RECORDS_COPY = "records.jsonl"
_JSON_START = re.compile(r"\s*(\{|\[\s*(\{|$))")


def fingerprint(path: Path, *options: object) -> str:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(ascii(options).encode())
    return digest.hexdigest()[:24]


class _Ids(dict[str, int]):
    """Maps each custom id to its line, and refuses a repeated one."""

    def add(self, number: int, custom_id: str) -> None:
        if (earlier := self.setdefault(custom_id, number)) != number:
            raise repeated(number, custom_id, earlier)


class RequestFile:
    """A file in OpenAI's batch input format."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        self.notice: str | None = None
        self._path = path
        self._endpoint = ROUTES["chat"].path
        models: dict[str, None] = {}
        ids = _Ids()
        for count, request in enumerate(read_requests(path, None)):
            if isinstance(request, BadLine):
                looks_plain = request.code in ("invalid_json_line", "missing_required_parameter")
                advice = "; for plain records, give --template" * (looks_plain and not count)
                raise InvalidRequest(f"{request}{advice}")
            ids.add(request.number, request.custom_id)
            self._endpoint = request.url or self._endpoint
            match request.body:
                case {"model": str(model)}:
                    models[model] = None
        self.models = list(models)
        """The models that the lines name."""

    def requests(self, kind: str | None, folder: Path) -> tuple[Path, str]:
        return self._path, self._endpoint

    def annotated(self, results: Iterable[bytes], folder: Path) -> Iterable[bytes]:
        return results


@dataclass(frozen=True)
class PromptOptions:
    template: str
    system: str | None
    max_tokens: int | None
    temperature: float | None


class RecordFile:
    """CSV, TSV or JSON records. A record's id is its `custom_id` field, or its position from 1."""

    def __init__(
        self,
        path: Path,
        encoding: str | None,
        options: PromptOptions,
        is_quoted: bool | None = None,
        *,
        resumes: bool = False,
    ) -> None:
        """A run that `resumes` has its records already, so the file is not checked again."""
        self.name = path.name
        self.models: list[str] = []
        self.notice: str | None = None
        """What the user should know of how the file was read."""
        self._path = path
        self._encoding = encoding
        self._is_quoted = is_quoted
        self._options = options
        self._template = PromptTemplate(options.template)
        if not resumes:
            self._check()
            self.notice = self._file.notice

    @cached_property
    def _file(self) -> JsonRecords | TableRecords:
        read, suffix = partial(record_lines, self._path, self._encoding), self._path.suffix.lower()
        _, first = next(read(), (0, ""))
        if not first or _JSON_START.match(first) or "json" in suffix:
            return JsonRecords(read, self._template.fields)
        # One column shows no delimiter, so the first of these is taken.
        delimiters = "\t,;|" if suffix in (".tsv", ".tab", ".txt") else ",;\t|"
        return TableRecords(read, self._template.fields, delimiters, self._is_quoted)

    def _check(self) -> None:
        ids = _Ids()
        for number, id, _ in self._read():
            if not 0 < len(id) <= MAX_ID_LENGTH:
                cause = f"custom_id must be 1 to {MAX_ID_LENGTH} characters; got {id!r:.60}"
                raise InvalidRequest(f"line {number}: {cause}")
            ids.add(number, id)
            if len(ids) > MAX_LINES:
                raise InvalidRequest(f"it has more than {MAX_LINES:,} records; split it")
        if not ids:
            raise InvalidRequest("it has no records")

    def requests(self, kind: str | None, folder: Path) -> tuple[Path, str]:
        """Writes a batch file for a model of this kind. Returns its path and endpoint."""
        method = "embeddings" if kind == EMBEDDER else "chat"
        path = folder / "input.jsonl"
        with path.open("wb") as file, (folder / _RECORDS_COPY).open("wb") as copy:
            for _, id, record in self._read():
                text = self._template.fill(record)
                body = {"input": text} if kind == EMBEDDER else self._chat(text)
                file.write(to_json({"custom_id": id, "body": body}) + b"\n")
                copy.write(to_json(record, inf_nan_mode="strings") + b"\n")
            copy.flush()
            os.fsync(copy.fileno())
        return path, ROUTES[method].path

    def annotated(self, results: Iterable[bytes], folder: Path) -> Iterator[bytes]:
        """Adds each result's record, as `requests` read it: the file may have changed since."""
        with (folder / _RECORDS_COPY).open("rb") as copy:
            for result, record in zip(results, copy, strict=True):
                yield b'%b,"input":%b}' % (result[:-1], record[:-1])

    def _read(self) -> Iterator[tuple[int, str, Json]]:
        for position, (number, record) in enumerate(self._file.records(), 1):
            id = record.get("custom_id")
            yield number, str(position if id is None else id), record

    def _chat(self, text: str) -> Json:
        turns = {"system": self._options.system, "user": text}
        messages = [{"role": role, "content": c} for role, c in turns.items() if c is not None]
        sampling = {name: getattr(self._options, name) for name in ("max_tokens", "temperature")}
        return {"messages": messages} | {k: v for k, v in sampling.items() if v is not None}


BatchSource = RequestFile | RecordFile
