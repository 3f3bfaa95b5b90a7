"""The two kinds of input: OpenAI's requests, and records with a template. Both check the whole
file when they are made, so that a fault shows before a model loads."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Protocol

from pydantic_core import to_json

from headway.exceptions import InvalidRequest
from headway.jobs.command.tables import read_records
from headway.jobs.command.template import Template
from headway.jobs.input import MAX_ID_LENGTH, MAX_LINES, read_entries
from headway.jobs.text import BadLine
from headway.protocols.parsing import Json
from headway.protocols.routes import EMBEDDER, ROUTES


class Source(Protocol):
    models: list[str]
    """Those that the lines name."""

    def requests(self, kind: str | None, scratch: Path) -> tuple[Path, str]:
        """A batch file for a model of this kind, and its endpoint."""

    def records(self) -> Iterator[Json | None]:
        """What to put beside each result."""


def fingerprint(path: Path, *options: object) -> str:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(ascii(options).encode())
    return digest.hexdigest()[:24]


class Requests:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._endpoint = ROUTES["chat"].path
        models: dict[str, None] = {}
        for count, entry in enumerate(read_entries(path, None)):
            if isinstance(entry, BadLine):
                looks_plain = entry.code in ("invalid_json_line", "missing_required_parameter")
                advice = "; for plain records, give --template" * (looks_plain and not count)
                raise InvalidRequest(f"{entry}{advice}")
            self._endpoint = entry.url or self._endpoint
            if isinstance(entry.body, dict) and isinstance(model := entry.body.get("model"), str):
                models[model] = None
        self.models = list(models)

    def requests(self, kind: str | None, scratch: Path) -> tuple[Path, str]:
        return self._path, self._endpoint

    def records(self) -> Iterator[None]:
        return repeat(None)


@dataclass(frozen=True)
class Prompting:
    template: str
    system: str | None
    max_tokens: int | None
    temperature: float | None


class Records:
    """A record's id is its `custom_id` field, or else its position from 1."""

    def __init__(self, path: Path, encoding: str | None, prompting: Prompting) -> None:
        self.models: list[str] = []
        self._path = path
        self._encoding = encoding
        self._prompting = prompting
        self._template = Template(prompting.template)
        seen: dict[str, int] = {}
        for number, id, _ in self._read():
            if not 0 < len(id) <= MAX_ID_LENGTH:
                cause = f"custom_id must be 1 to {MAX_ID_LENGTH} characters; got {id!r:.60}"
                raise InvalidRequest(f"line {number}: {cause}")
            if seen.setdefault(id, number) != number:
                cause = f"the custom_id {id!r:.100} is also on line {seen[id]}"
                raise InvalidRequest(f"line {number}: {cause}")
            if len(seen) > MAX_LINES:
                raise InvalidRequest(f"it has more than {MAX_LINES:,} records; split it")
        if not seen:
            raise InvalidRequest("it has no records")

    def requests(self, kind: str | None, scratch: Path) -> tuple[Path, str]:
        method = "embeddings" if kind == EMBEDDER else "chat"
        with scratch.open("wb") as file:
            for _, id, record in self._read():
                text = self._template.fill(record)
                body = {"input": text} if kind == EMBEDDER else self._chat(text)
                file.write(to_json({"custom_id": id, "body": body}) + b"\n")
        return scratch, ROUTES[method].path

    def records(self) -> Iterator[Json]:
        return (record for _, _, record in self._read())

    def _read(self) -> Iterator[tuple[int, str, Json]]:
        records = read_records(self._path, self._template.fields, self._encoding)
        for position, (number, record) in enumerate(records, 1):
            yield number, str(record.get("custom_id", position)), record

    def _chat(self, text: str) -> Json:
        how = self._prompting
        turns = {"system": how.system, "user": text}
        messages = [{"role": role, "content": c} for role, c in turns.items() if c is not None]
        body = {"messages": messages, "max_tokens": how.max_tokens, "temperature": how.temperature}
        return {name: value for name, value in body.items() if value is not None}
