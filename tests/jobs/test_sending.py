"""Which failures are a line's own, and which only pause its job."""

import asyncio
import errno
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest

from headway import exceptions
from headway.jobs import job, service
from headway.jobs.records import File, LinePosition, new_file_id
from headway.jobs.sending import LineSender, RetryLater
from headway.jobs.spool import SpooledLine
from headway.jobs.store import store_for
from headway.protocols.openai.batches import BatchBody
from headway.protocols.openai.errors import UpstreamNotReady
from headway.urgency import Urgency

BATCH = SimpleNamespace(id="batch", tenant="acme", priority=10, endpoint="/v1/completions")


def send(respond, *bodies, resends=0):
    model = SimpleNamespace(capacity=8, respond=respond)
    sender = LineSender(SimpleNamespace(models={"model": model}, model=lambda name: model))
    lines = [SpooledLine(LinePosition("batch", 1, "a"), b"", "model", body) for body in bodies]

    async def send_one(line):
        result = await sender.send(BATCH, line, 1)
        for _ in range(resends):
            if isinstance(result, RetryLater):
                result = await sender.resend(BATCH, line, 1, result)
        return result

    async def send_all():
        return await asyncio.gather(*map(send_one, lines))

    return asyncio.run(send_all())


def in_a_replica(cause):
    error = exceptions.RayTaskError("a traceback")
    error.cause = cause
    return error


@pytest.mark.parametrize("wrap", [lambda error: error, in_a_replica])
@pytest.mark.parametrize(
    "error",
    [
        exceptions.ObjectStoreFullError("enlarge /dev/shm"),
        exceptions.ObjectLostError("its node has gone"),
        exceptions.OutOfMemoryError("the device is full"),
        exceptions.RaySystemError("out of file descriptors"),
        exceptions.ActorUnavailableError("it is restarting"),
        OSError(errno.EMFILE, "Too many open files"),
        MemoryError("cannot allocate"),
    ],
)
def test_a_fault_of_the_server_is_waited_out(error, wrap):
    assert send(AsyncMock(side_effect=wrap(error)), b"{}", resends=30) == [RetryLater(str(error))]


@pytest.mark.parametrize(
    "error",
    [
        exceptions.InvalidRequest("too long"),
        exceptions.EngineError("its output was not finite"),
        exceptions.DeadlineExceeded("too late"),
        in_a_replica(KeyError("a bug")),
    ],
)
def test_a_fault_of_the_line_fails_it(error):
    (result,) = send(AsyncMock(side_effect=error), b"{}")
    assert result.tally.failed == 1


def failing_beside_the_fatal_line(error):
    running = []

    async def respond(method, fields, raw):
        running.append(raw)
        await asyncio.sleep(0)
        is_lost = b'"fatal"' in running
        await asyncio.sleep(0)
        running.remove(raw)
        if is_lost:
            raise error
        return b"{}", 0

    return respond


def test_a_line_that_meets_a_bug_in_the_server_fails_alone():
    results = send(failing_beside_the_fatal_line(KeyError("oops")), b"1", b'"fatal"', resends=30)
    assert [result.tally.failed for result in results] == [0, 1]


def test_a_line_that_kills_replicas_fails_alone():
    respond = failing_beside_the_fatal_line(exceptions.ReplicaDiedError("it died"))
    results = send(respond, b"1", b'"fatal"', b"3")
    assert [result.tally.failed for result in results] == [0, 1, 0]


@pytest.mark.parametrize(
    "error",
    [
        exceptions.OutOfMemoryError("the device ran out of memory"),
        exceptions.DeploymentUnavailableError("the upstream is unavailable: it timed out"),
        UpstreamNotReady("blocked by a filter", 403),
    ],
)
def test_a_line_that_causes_a_fault_of_the_server_fails_alone(error):
    results = send(failing_beside_the_fatal_line(error), b"1", b'"fatal"', b"3", resends=30)
    assert [result.tally.first_error for result in results] == ["", str(error), ""]


@pytest.mark.parametrize(
    "error",
    [
        exceptions.ObjectStoreFullError("enlarge /dev/shm"),
        exceptions.Overloaded("too many tokens a minute"),
        UpstreamNotReady("too little credit", 402),
    ],
)
def test_a_limit_that_a_probe_passes_is_still_waited_out(error):
    assert send(failing_beside_the_fatal_line(error), b'"fatal"', resends=30) == [
        RetryLater(str(error))
    ]


def test_a_job_that_meets_a_bug_says_so_and_tries_again(tmp_path, monkeypatch):
    validate = MagicMock(side_effect=KeyError("oops"))
    monkeypatch.setattr(job, "validate", validate)
    jobs = service.JobService(store_for(tmp_path, 0), MagicMock())
    file = File(id=new_file_id(), tenant="default", filename="in", purpose="batch", bytes=0)
    jobs.store.add_file(file)

    async def run():
        async with jobs.running():
            body = BatchBody(input_file_id=file.id, endpoint="/v1/completions")
            await jobs.create(body, Urgency())
            while not (problems := jobs.recent()[0].problems):
                await asyncio.sleep(0)
            validate.side_effect = job.InvalidBatchInput([])
            while not jobs.recent()[0].has_ended:
                await asyncio.sleep(0.01)
            return problems

    (problem,) = asyncio.run(run())
    assert "paused: the server failed (KeyError('oops'))" in problem.message
