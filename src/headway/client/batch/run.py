"""Starts or finds a command's batch, shows its progress, and saves its results."""

import heapq
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from pydantic_core import from_json
from tqdm import tqdm

from headway.client.batch.api import BatchApi
from headway.client.batch.destination import Destination
from headway.client.batch.sources import Source
from headway.client.connection import Unreachable
from headway.exceptions import HeadwayError, InvalidRequest
from headway.jobs.records import ENDED
from headway.jobs.results import one_line
from headway.protocols.parsing import Json

POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Outcome:
    status: str
    completed: int
    failed: int
    first_error: str | None


def run(api: BatchApi, source: Source, model: str | None, destination: Destination) -> Outcome:
    batch = api.find(name) if (name := destination.run) else None
    if batch is None:
        path, endpoint = source.requests(api.kind_of(model), destination.folder)
        batch = api.create(api.upload(path), endpoint, model, destination.begin_run(), source.name)
    batch = _follow(api, batch)

    first_error = None
    if batch["status"] != "failed":
        results = source.annotated(_in_order(api, batch), destination.folder)
        destination.write(map(one_line, results))
        if batch["error_file_id"]:
            first = from_json(next(api.lines(batch["error_file_id"])))
            first_error = f"{first['custom_id']!r}: {first['error']['message']}"
    destination.end_run()
    for field in ("input_file_id", "output_file_id", "error_file_id"):
        with suppress(HeadwayError):
            if batch[field]:
                api.delete(batch[field])
    if batch["status"] == "failed":
        raise InvalidRequest(batch["errors"]["data"][0]["message"])
    counts = batch["request_counts"]
    return Outcome(batch["status"], counts["completed"], counts["failed"], first_error)


def _follow(api: BatchApi, batch: Json) -> Json:
    """A server that is restarted meanwhile is waited for."""
    bar, said = None, None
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
            if notice and notice != said:
                tqdm.write(notice, file=sys.stderr)
            said = notice
    finally:
        if bar is not None:
            bar.close()


def _in_order(api: BatchApi, batch: Json) -> Iterable[bytes]:
    """Each file is in the input's order, and so are the ids with which their lines begin."""
    files = filter(None, (batch["output_file_id"], batch["error_file_id"]))
    return heapq.merge(*map(api.lines, files))
