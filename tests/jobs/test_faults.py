import random
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from headway.exceptions import StorageError
from headway.jobs import folder
from headway.jobs.job import PauseState
from headway.jobs.records import File, LinePosition, SpooledFile, new_file_id
from headway.jobs.spool import Spool, building
from headway.jobs.store import store_for
from tests.jobs.batches import done, ids, outcome, request, submit, text, wait
from tests.runtime.conftest import eventually
from tests.server.process import run_headway, serving, serving_all


def test_every_line_comes_out_once_though_the_server_is_killed_20_times(tiny_model, tmp_path):
    rng, flag = random.Random(7), f"--data-dir={tmp_path}"
    requests = [
        request(n, echo=True, max_tokens=24, **({"n": 0} if n % 9 == 0 else {}))
        for n in range(3000)
    ]
    # The first kills land in the check, and the last as the files are written.
    marks = [0, 0, *sorted(rng.sample(range(400, 2600), 17)), 3000]
    batch = None
    for mark in marks:
        with serving(tiny_model, flag) as server:
            batch = batch or submit(server, requests)
            assert done(server.openai.batches.retrieve(batch.id)) >= done(batch)
            batch = wait(server, batch, lambda now, mark=mark: done(now) >= mark)
            time.sleep(rng.random() / 100)
            server.process.kill()

    with serving(tiny_model, flag) as server:
        batch, output, errors = outcome(server, batch)
        eventually(lambda: not list(tmp_path.glob("batches/*")))
    assert (batch.status, done(batch)) == ("completed", 3000)
    assert ids(errors) == ids(requests[::9])
    assert ids(output) == [str(n) for n in range(3000) if n % 9]
    assert all(text(each).startswith(f"Line {each['custom_id']}") for each in output)
    kept = {batch.input_file_id, batch.output_file_id, batch.error_file_id}
    assert {path.name for path in tmp_path.glob("*/*")} == kept


def test_a_job_waits_for_its_model_after_a_restart(tiny_model, tmp_path):
    flag = f"--data-dir={tmp_path}"
    with serving(tiny_model, flag) as server:
        requests = [request(n, max_tokens=100, ignore_eos=True) for n in range(50_000)]
        batch = wait(server, submit(server, requests), done)
        server.process.terminate()
        assert server.process.wait() == 0
    with serving_all(flag) as server:
        batch = wait(server, batch, lambda now: now.errors)
        assert (batch.status, batch.request_counts.failed) == ("in_progress", 0)
        assert "'model' is not served" in batch.errors.data[0].message


def test_many_small_results_take_little_of_the_disk(tmp_path):
    (tmp_path / "batches").mkdir()
    with building(own := folder.DataFolder(tmp_path), "batch"):
        pass
    with closing(Spool(own, "batch")) as spool:
        for number in range(1000):
            spool.record([LinePosition("batch", number, "a").answered(b"{}", 0)])
        assert sum(path.stat().st_size for path in tmp_path.glob("batches/*")) < 2**22


def test_a_pause_that_comes_and_goes_is_logged_once(caplog):
    pauses = PauseState("batch")
    for _ in range(3):
        pauses.begin("model_unavailable", "it is busy")
        pauses.end("model_unavailable")
    assert caplog.text.count("is paused") == 1


def test_a_file_can_be_deleted_with_no_free_space(tmp_path):
    store = store_for(tmp_path, 0)
    store.add_file(file := File(id=new_file_id(), tenant="", filename="", purpose="", bytes=0))
    sizes = {path: path.stat().st_size for path in tmp_path.iterdir()}
    store.delete_file(file.id, "")
    assert {path: path.stat().st_size for path in tmp_path.iterdir()} == sizes
    store.close()


def test_a_second_server_on_a_folder_is_refused(server, data_dir):
    result = run_headway("serve", "--port=0", f"--data-dir={data_dir}")
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: another Headway is using the data folder {data_dir}")


def test_each_port_has_a_default_folder_once_it_is_needed(data_home):
    with serving_all() as server:
        own = data_home / "headway" / f"port-{httpx.URL(server.url).port}"
        assert not own.exists()
        file = server.openai.files.create(file=b"x", purpose="batch")
        assert (own / "files" / file.id).exists()


def format_of(data_dir):
    with closing(sqlite3.connect(data_dir / "headway.sqlite")) as index:
        return index.execute("PRAGMA user_version").fetchone()[0]


def test_a_new_folder_has_format_3(tmp_path):
    store_for(tmp_path, 0).close()
    assert format_of(tmp_path) == 3


def test_a_folder_with_a_file_in_a_spool_is_kept_from_the_version_that_would_delete_it(tmp_path):
    in_spool = SpooledFile("batch_" + "0" * 24, "output", "completed")
    fields = {"tenant": "a", "filename": "out", "purpose": "batch_output", "bytes": 1}
    file = File(id=new_file_id(), in_spool=in_spool, **fields)
    with closing(store_for(tmp_path, 0)) as store:
        store.add_file(file)
    assert format_of(tmp_path) == 4
    with closing(store_for(tmp_path, 0)) as store:
        assert store.file(file.id, "a") == file


def test_a_newer_folder_is_refused_and_left_alone(tmp_path):
    store_for(tmp_path, 0).close()
    with closing(sqlite3.connect(tmp_path / "headway.sqlite")) as index:
        index.executescript("CREATE TABLE later (x); PRAGMA user_version = 99")
    with pytest.raises(StorageError, match="from a newer version"):
        store_for(tmp_path, 0)
    with closing(sqlite3.connect(tmp_path / "headway.sqlite")) as index:
        assert index.execute("SELECT * FROM later").fetchall() == []


def test_a_folder_of_an_unreleased_format_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "headway.sqlite")) as index:
        index.execute("PRAGMA user_version = 2")
    with pytest.raises(StorageError, match="its format is 2"):
        store_for(tmp_path, 0)


def test_a_folder_of_format_3_opens_whole(tiny_model, tmp_path):
    """The archive is what version 0.1.0 left when it was killed in the last of three batches."""
    shutil.unpack_archive(Path(__file__).with_name("format-3.tar.gz"), tmp_path, filter="data")
    contents = {path.name: path.read_bytes() for path in tmp_path.glob("files/*")}
    with closing(sqlite3.connect(tmp_path / "headway.sqlite")) as index, index:
        index.execute("UPDATE batches SET record = json_set(record, '$.expires_at', 9999999999)")
    with serving(tiny_model, f"--data-dir={tmp_path}") as server:
        files = server.openai.files
        assert {id: files.content(id).content for id in contents} == contents
        outcomes = [outcome(server, batch) for batch in server.openai.batches.list()]
        assert [(batch.status, ids(output), ids(errors)) for batch, output, errors in outcomes] == [
            ("completed", ["d", "f"], ["e"]),
            ("cancelled", [], ["c"]),
            ("completed", ["a"], ["b"]),
        ]
        assert outcomes[0][1][0]["response"]["body"]["id"] == "cmpl-9f77feb39e489e20f1ac44a2"
    with closing(store_for(tmp_path, 0)) as store:
        assert [batch.tally.unanswered for batch in store.ended(3)[0]] == [0, 1, 0]
    assert format_of(tmp_path) == 3


def test_what_a_crash_left_is_removed_and_the_users_own_files_stay(tmp_path):
    (tmp_path / "files").mkdir()
    for name in ("file-" + "0" * 24, "notes.txt"):
        (tmp_path / "files" / name).touch()
    store_for(tmp_path, 0).close()
    assert [path.name for path in tmp_path.glob("files/*")] == ["notes.txt"]


@pytest.mark.parametrize(
    ("name", "cause"), [("", "File exists"), ("headway.sqlite", "not a database")]
)
def test_a_folder_that_cannot_be_used_is_named(tmp_path, name, cause):
    (path := tmp_path / "data" / name).parent.mkdir(exist_ok=True)
    path.write_text("Something else. " * 20)
    with pytest.raises(StorageError, match=cause):
        store_for(tmp_path / "data", 0)
