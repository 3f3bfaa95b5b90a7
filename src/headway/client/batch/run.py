"""Starts or finds a command's batch, shows its progress, and saves its results."""

import heapq
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json
from tqdm import tqdm

from headway.client.batch.output_file import OutputFile
from headway.client.batch.sources import BatchSource
from headway.client.connection import RemoteServer, Unreachable
from headway.exceptions import HeadwayError, InvalidRequest
from headway.jobs.records import ENDED
from headway.jobs.results import one_line
from headway.protocols.parsing import Json

POLL_SECONDS = 0.25

_RUN_KEY = "headway_run"
"""In a batch's metadata: the name by which a resumed command finds the batch."""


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
        output.write(map(one_line, results))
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
