"""Jobs on a small disk of their own, which the tests fill to its last byte."""

import shutil
import sqlite3
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests.jobs.batches import ENDLESS, as_file, done, ids, lines, outcome, request, submit, wait
from tests.server.process import serving_all
from tests.tiny_encoders import write_encoder

SIZE = 2**24


class Disk:
    def __init__(self, folder, holder):
        self.flag = f"--data-dir={folder}"
        self.prefix = ["nsenter", f"--target={holder}", "-U", "-m", "--preserve-credentials"]
        self.root = Path(f"/proc/{holder}/root{folder}")

    def serving(self, *models):
        return serving_all(*models, self.flag, prefix=self.prefix)

    def fill(self, leaving=0):
        with (self.root / "ballast").open("ab", buffering=0) as ballast:
            with suppress(OSError):
                while ballast.write(bytes(SIZE)):
                    pass
            ballast.truncate(ballast.tell() - leaving)

    def empty(self):
        (self.root / "ballast").unlink()


@pytest.fixture
def disk(tmp_path):
    """It lasts as long as a process that does nothing else, so it outlives servers."""
    mount = f"mount -t tmpfs -o size={SIZE} none {tmp_path} && echo && exec cat"
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user cannot mount a small disk")
        yield Disk(tmp_path, holder.pid)


def is_paused(batch):
    return batch.errors


def many(count):
    return [request(n, max_tokens=30, ignore_eos=True) for n in range(count)]


def test_a_full_disk_pauses_a_job_and_loses_nothing(tiny_model, disk):
    with disk.serving(tiny_model) as server:
        batch = wait(server, submit(server, requests := many(1500)), done)
        disk.fill()
        paused = wait(server, batch, is_paused)
        assert paused.errors.data[0].code == "storage_error"
        assert any(word in paused.errors.data[0].message for word in ("full", "No space"))
        refused = server.http.post("/v1/files", files={"file": bytes(2**21)})
        assert (refused.status_code, server.chat().status_code) == (507, 200)

        disk.empty()
        batch, output, _ = outcome(server, batch)
        assert (batch.status, batch.errors, ids(output)) == ("completed", None, ids(requests))
        assert "is paused" in server.log()


def test_a_paused_job_is_cancelled_with_its_answers_also_after_restarts(tiny_model, disk):
    with disk.serving(tiny_model) as server:
        batch = wait(server, submit(server, requests := many(5000)), done)
        disk.fill()
        wait(server, batch, is_paused)
        server.process.terminate()
        assert server.process.wait() == 0
    disk.fill()  # the server's logs have gone
    with disk.serving(tiny_model) as server:
        paused = wait(server, batch, is_paused)
        server.openai.batches.cancel(batch.id)
        batch, output, errors = outcome(server, batch)
    assert (batch.status, batch.errors) == ("cancelled", None)
    assert len(output) == batch.request_counts.completed >= done(paused) > 0
    assert sorted(ids(output + errors)) == sorted(ids(requests))
    assert {each["error"]["code"] for each in errors} == {"batch_cancelled"}

    disk.fill()
    with disk.serving() as server:
        server.openai.files.delete(batch.error_file_id)
        assert lines(server, batch.output_file_id) == output
        server.openai.files.delete(batch.output_file_id)
        assert list(disk.root.glob("batches/*")) == []
        assert server.openai.files.create(file=bytes(2**18), purpose="batch").bytes == 2**18


def test_a_folder_of_format_3_opens_on_a_full_disk(tiny_model, disk, tmp_path_factory):
    """Closing the index removes its log, as a clean exit does, so no change has any room."""
    old = tmp_path_factory.mktemp("old")
    shutil.unpack_archive(Path(__file__).with_name("format-3.tar.gz"), old, filter="data")
    with closing(sqlite3.connect(old / "headway.sqlite")) as index, index:
        index.execute("UPDATE batches SET record = json_set(record, '$.expires_at', 9999999999)")
    shutil.copytree(old, disk.root, dirs_exist_ok=True)
    disk.fill()
    with disk.serving(tiny_model, "--served-model-name=model") as server:
        unfinished, _, ended = server.openai.batches.list()
        assert ids(lines(server, ended.output_file_id)) == ["a"]
        wait(server, unfinished, is_paused)
        disk.empty()
        _, output, errors = outcome(server, unfinished)
        assert (ids(output), ids(errors)) == (["d", "f"], ["e"])


def test_a_paused_job_expires(tiny_model, disk):
    with disk.serving(tiny_model) as server:
        requests = [request(n, **ENDLESS) for n in range(5000)]
        batch = submit(server, requests, completion_window="3s")
        batch = wait(server, batch, lambda now: now.in_progress_at)
        disk.fill()
        batch, output, errors = outcome(server, batch)
    assert (batch.status, sorted(ids(output + errors))) == ("expired", sorted(ids(requests)))


def test_a_job_with_no_room_to_be_checked_can_be_cancelled_or_expire(tiny_model, disk):
    with disk.serving(tiny_model) as server:
        file = server.openai.files.create(file=as_file(many(10_000)), purpose="batch")
        disk.fill(leaving=2**18)
        body = {"input_file_id": file.id, "endpoint": "/v1/completions"}
        brief = server.openai.batches.create(**body, completion_window="1s")
        assert wait(server, brief).status == "expired"
        batch = server.openai.batches.create(**body, completion_window="24h")
        assert wait(server, batch, is_paused).status == "validating"
        server.openai.batches.cancel(batch.id)
        assert wait(server, batch).status == "cancelled"


def test_a_reply_that_does_not_fit_in_shared_memory_spills_or_else_pauses_its_job(
    disk, tmp_path_factory
):
    """Smaller ones go through a socket instead."""
    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 1}
    wide = write_encoder(tmp_path_factory.mktemp("wide"), **sizes)
    mount = f'mount -t tmpfs -o size={4 * SIZE} none /dev/shm && exec "$@"'
    with serving_all(wide, prefix=[*disk.prefix, "sh", "-c", mount, "sh"]) as server:
        ballast = Path(f"/proc/{server.process.pid}/root/dev/shm/ballast")
        with pytest.raises(OSError, match="No space"):
            ballast.write_bytes(bytes(4 * SIZE))
        requests = [{"custom_id": n, "body": {"input": ["a"] * int(n)}} for n in ("100", "1000")]
        assert (
            wait(server, submit(server, requests, "/v1/embeddings")).request_counts.completed == 2
        )
        (spill_folder,) = ballast.parent.glob("*/store/spill")
        shutil.rmtree(spill_folder.readlink())
        batch = wait(server, submit(server, requests, "/v1/embeddings"), is_paused)
        assert "/dev/shm" in batch.errors.data[0].message
        ballast.unlink()
        counts = wait(server, batch).request_counts
        assert (counts.completed, counts.failed) == (2, 0)


def test_stored_responses_can_be_read_and_deleted_after_a_restart(disk, tiny_model):
    ask = {"input": "Hello", "max_output_tokens": 2, "store": True}
    with disk.serving(tiny_model) as server:
        id = server.http.post("/v1/responses", json=ask).json()["id"]
        server.process.terminate()
        server.process.wait()
    disk.fill()
    with disk.serving(tiny_model) as server:
        assert server.http.post("/v1/responses", json=ask).status_code == 507
        assert server.openai.responses.retrieve(id).id == id
        server.openai.responses.delete(id)
    assert not any(b"Hello" in path.read_bytes() for path in disk.root.glob("responses/*"))
