"""Starts or finds a command's batch, shows its progress, and saves its results."""

import fcntl
import heapq
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json
from tqdm import tqdm

from headway.client.batch.sources import BatchSource
from headway.client.connection import RemoteServer, Unreachable
from headway.exceptions import HeadwayError, InvalidRequest
from headway.jobs.records import ENDED, as_json_line
from headway.validation.values import Json

POLL_SECONDS = 0.25

_RUN_KEY = "headway_run"
"""In a batch's metadata: the name by which a resumed command finds the batch."""

_ID_START = b'{"id":"batch_req_'


class OutputFile:
    """The output, and the folder beside it from which an interrupted run resumes. Each result's id
    contains the command's fingerprint, so a rerun recognises its own output."""

    def __init__(self, path: Path, fingerprint: str) -> None:
        self.path = path
        self.folder = Path(f"{path}.headway")
        self._fingerprint = fingerprint
        self._signature = _ID_START + fingerprint.encode()
        self._marker = self.folder / "headway-run"

    def is_written(self) -> bool:
        """Whether this command's output exists. Raises if any other file has its name."""
        if self.path.is_file():
            with self.path.open("rb") as file:
                start = file.read(len(self._signature))
            if start in (b"", self._signature):
                return bool(start)
        elif not self.path.exists():
            return False
        raise InvalidRequest(
            f"{self.path} exists, and is not this command's output; choose another name, or move it"
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder for the block, and then removes it unless it has a run to resume."""
        self.folder.mkdir(exist_ok=True)
        if any(self.folder.iterdir()) and not self._marker.exists():
            raise InvalidRequest(
                f"{self.folder} exists, and is not this command's; choose another name, or move it"
            )
        with ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(self.folder, os.O_RDONLY))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidRequest(f"another run is writing {self.path}") from None
            if self.run and not self.has_begun:
                raise InvalidRequest(
                    f"an unfinished run for {self.path} had other input or options; finish that "
                    f"one, choose another name, or delete {self.folder}"
                )
            try:
                self._marker.touch()
                yield
            finally:
                if not self.run:
                    shutil.rmtree(self.folder)

    @property
    def run(self) -> str:
        """The name by which the run's batch is found. It is empty until the run begins."""
        return self._marker.read_text() if self._marker.exists() else ""

    @property
    def has_begun(self) -> bool:
        """Whether a run with this input and these options is unfinished."""
        return self.run.startswith(self._fingerprint)

    def begin_run(self) -> str:
        self._marker.write_text(name := f"{self._fingerprint}-{secrets.token_hex(8)}")
        return name

    def end_run(self) -> None:
        self._marker.write_text("")

    def write(self, lines: Iterable[bytes]) -> None:
        """The file appears whole, or not at all."""
        draft = self.folder / "output"
        with draft.open("wb") as file:
            file.writelines(self._signature + line[len(self._signature) :] for line in lines)
            file.flush()
            os.fsync(file.fileno())
        self.is_written()  # raises if another file has taken the name during the run
        shutil.move(draft, self.path.resolve())


class BatchApi(RemoteServer):
    """A client of a Headway server's Files and Batches APIs."""

    def kind_of(self, model: str | None) -> str | None:
        listed = self._call("GET", "models").get("data", [])
        return next((each.get("kind") for each in listed if model in (None, each["id"])), None)

    def find(self, run: str) -> Json | None:
        query: Json = {"limit": 100}
        while True:
            page = self._call("GET", "batches", params=query)
            for batch in page["data"]:
                if (batch["metadata"] or {}).get(_RUN_KEY) == run:
                    return dict(batch)
            if not page["has_more"]:
                return None
            query["after"] = page["last_id"]

    def upload(self, path: Path) -> str:
        with path.open("rb") as file:
            files = {"file": (ascii(path.name)[1:-1], file)}
            return str(self._call("POST", "files", data={"purpose": "batch"}, files=files)["id"])

    def create(self, file_id: str, endpoint: str, model: str | None, run: str, name: str) -> Json:
        body = {"input_file_id": file_id, "endpoint": endpoint, "model": model}
        name = name.encode(errors="replace").decode()  # a file's name need not be text
        fields = {"completion_window": "365d", "metadata": {_RUN_KEY: run, "name": name}}
        return self._call("POST", "batches", json=body | fields)

    def batch(self, id: str) -> Json:
        return self._call("GET", f"batches/{id}")

    def lines(self, file_id: str) -> Iterator[bytes]:
        with self.request("GET", f"files/{file_id}/content") as response:
            yield from map(str.encode, response.iter_lines())

    def delete(self, file_id: str) -> None:
        self._call("DELETE", f"files/{file_id}")

    def _call(self, method: str, path: str, **arguments: Any) -> Json:
        with self.json(method, path, **arguments) as reply:
            return reply


@dataclass(frozen=True)
class RunSummary:
    status: str
    completed: int
    failed: int
    first_error: str | None


def run(api: BatchApi, source: BatchSource, model: str | None, output: OutputFile) -> RunSummary:
    batch = api.find(name) if (name := output.run) else None
    if batch is None:
        path, endpoint = source.requests(api.kind_of(model), output.folder)
        batch = api.create(api.upload(path), endpoint, model, output.begin_run(), source.name)
    batch = _follow(api, batch)

    first_error = None
    if batch["status"] != "failed":
        results = source.annotated(_in_order(api, batch), output.folder)
        output.write(map(as_json_line, results))
        if batch["error_file_id"]:
            first = from_json(next(api.lines(batch["error_file_id"])))
            first_error = f"{first['custom_id']!r}: {first['error']['message']}"
    output.end_run()
    for field in ("input_file_id", "output_file_id", "error_file_id"):
        with suppress(HeadwayError):
            if batch[field]:
                api.delete(batch[field])
    if batch["status"] == "failed":
        raise InvalidRequest(batch["errors"]["data"][0]["message"])
    counts = batch["request_counts"]
    return RunSummary(batch["status"], counts["completed"], counts["failed"], first_error)


def _follow(api: BatchApi, batch: Json) -> Json:
    """Shows progress until the batch ends. Keeps polling while the server restarts."""
    bar, last_notice = None, None
    try:
        while True:
            counts = batch["request_counts"]
            done = counts["completed"] + counts["failed"]
            if bar is None and counts["total"]:
                bar = tqdm(total=counts["total"], initial=done, unit="line", smoothing=0)
            if bar is not None:
                bar.update(done - bar.n)
            if batch["status"] in ENDED:
                return batch
            time.sleep(POLL_SECONDS)
            try:
                batch = api.batch(batch["id"])
                pause = batch["status"] not in ENDED and batch["errors"]
                notice = f"The job is {pause['data'][0]['message']}" if pause else None
            except Unreachable as error:
                notice = f"Waiting for the server: {error}"
            if notice and notice != last_notice:
                tqdm.write(notice, file=sys.stderr)
            last_notice = notice
    finally:
        if bar is not None:
            bar.close()


def _in_order(api: BatchApi, batch: Json) -> Iterable[bytes]:
    """Merges the output and error files. Lines begin with ids that sort in the input's order."""
    files = filter(None, (batch["output_file_id"], batch["error_file_id"]))
    return heapq.merge(*map(api.lines, files))
