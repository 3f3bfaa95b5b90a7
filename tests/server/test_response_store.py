"""What stored responses leave on the disk, and what waits for what."""

import asyncio
import random
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from threading import Event

import pytest

from headway.exceptions import StorageError
from headway.jobs.store import store_for
from headway.server.responses import database as database_module
from headway.server.responses.database import FORMAT, ResponseDatabase
from headway.server.responses.store import ResponseStore
from headway.urgency import Urgency
from tests.runtime.conftest import eventually

URGENT, BULK = Urgency(), Urgency(10)


@pytest.fixture
def jobs(tmp_path):
    with closing(store_for(tmp_path, 0)) as jobs:
        yield jobs


@pytest.fixture
def database(jobs):
    with closing(ResponseDatabase(jobs, "urgent")) as database:
        yield database


def item(n, repeats=1):
    return {"role": "user", "content": f"<{n}>" * repeats}


def response(n, repeats=1):
    return {"id": str(n), "output": [item(n, repeats)]}


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.glob("responses/*"))


def numbers_on_disk(folder):
    return set(map(int, re.findall(rb"<(\d+)>", on_disk(folder))))


def test_a_chain_takes_linear_space_and_its_last_response_keeps_it_whole(database, tmp_path):
    history = []
    for n in range(200):
        database.add("ours", history, response(n, 200))
        history.append(item(n, 200))
    for n in range(199):
        assert database.delete("ours", str(n))
    assert database.conversation("ours", "199").items == history
    assert len(on_disk(tmp_path)) < 200 * 3000

    database.delete("ours", "199")
    assert (numbers_on_disk(tmp_path), len(on_disk(tmp_path)) < 20_000) == (set(), True)


def test_deleted_text_leaves_the_disk_however_rows_have_moved(database, tmp_path):
    rng, kept = random.Random(0), []
    for n in range(600):
        database.add("ours", [], response(n, rng.choice([2, 10, 30, 300])))
        kept.append(n)
        while n % 100 == 99 and len(kept) > 30:
            database.delete("ours", str(kept.pop(rng.randrange(len(kept)))))
    assert numbers_on_disk(tmp_path) == set(kept)


def test_a_response_expires_after_30_days_and_is_then_erased(jobs, database, tmp_path, monkeypatch):
    def set_day(day):
        monkeypatch.setattr(database_module, "now", lambda: day * 86_400)

    set_day(0)
    for n in range(40):
        database.add("ours", [], response(n))
    set_day(29)
    database.add("ours", database.conversation("ours", "7").items, response(40))
    set_day(30)
    assert database.response("ours", "7") is database.conversation("ours", "7") is None
    database.close()

    async def restart():
        async with (store := ResponseStore(jobs)).running():
            await asyncio.to_thread(eventually, lambda: numbers_on_disk(tmp_path) == {7, 40})
            return await store.conversation("40", Urgency(tenant="ours"))

    assert asyncio.run(restart()).items == [item(7), item(40)]


def test_a_tenant_at_its_limit_must_delete_first(database, monkeypatch):
    monkeypatch.setattr(database_module, "MAX_TENANT_BYTES", 1)
    database.add("ours", [item(0)], response(1))
    with pytest.raises(StorageError, match="delete some"):
        database.check_room("ours")
    database.check_room("theirs")
    database.delete("ours", "1")
    database.check_room("ours")


def test_format_1_opens_whole(jobs, tmp_path, monkeypatch):
    """The archive is what a process left that was killed on day 0, with part of it in the logs."""
    shutil.unpack_archive(Path(__file__).with_name("responses-1.tar.gz"), tmp_path, filter="data")
    monkeypatch.setattr(database_module, "now", lambda: 0)
    ours, theirs = Urgency(tenant="ours"), Urgency(tenant="theirs")

    async def scenario():
        async with (store := ResponseStore(jobs)).running():
            assert await store.conversation("1", theirs) is None
            assert (await store.conversation("5", theirs)).items == [item(4), item(5)]
            assert (await store.response("3", ours)).startswith(b'{"id":"3"')
            items, ids, num_outputs = await store.conversation("3", ours)
            assert (items, num_outputs) == ([item(n) for n in range(4)], 1)
            assert b"<1>" in (await store.items(ids, ours))[ids[1]]
            await store.add(items, response(6), ours)
            for id in "136":
                assert await store.delete(id, ours)
            assert await store.delete("5", theirs)

    asyncio.run(scenario())
    assert numbers_on_disk(tmp_path) == set()


def test_a_database_of_a_newer_format_is_refused_and_left_alone(jobs, database, tmp_path):
    database.add("ours", [], response(0))
    database.close()
    with closing(sqlite3.connect(jobs.folder.responses("urgent"))) as newer:
        assert newer.execute("PRAGMA user_version").fetchone() == (FORMAT,)
        newer.execute(f"PRAGMA user_version = {FORMAT + 1}")
    before = on_disk(tmp_path)
    with pytest.raises(StorageError, match=f"newer version of Headway: its format is {FORMAT + 1}"):
        ResponseDatabase(jobs, "urgent").delete("ours", "0")
    assert on_disk(tmp_path) == before


def test_a_damaged_database_is_named_and_the_other_works(jobs, tmp_path):
    (tmp_path / "responses").mkdir()
    jobs.folder.responses("bulk").write_text("damaged" * 1000)

    async def scenario():
        async with (store := ResponseStore(jobs)).running():
            with pytest.raises(StorageError, match=r"bulk\.sqlite: file is not a database"):
                await store.can_store(BULK)
            assert await store.can_store(URGENT)

    asyncio.run(scenario())


def test_a_conversation_with_a_damaged_item_is_refused(jobs, database):
    database.add("ours", [item(0)], response(1))
    database.close()
    path = jobs.folder.responses("urgent")
    path.write_bytes(path.read_bytes().replace(b"<0>", bytes(3)))
    with (
        closing(ResponseDatabase(jobs, "urgent")) as damaged,
        pytest.raises(StorageError, match="a stored item is damaged"),
    ):
        damaged.conversation("ours", "1")


def test_urgent_work_does_not_wait_for_a_bulk_write(jobs):
    began, may_end = Event(), Event()

    def slow_items():
        began.set()
        may_end.wait()
        yield from ()

    async def scenario():
        async with (store := ResponseStore(jobs)).running():
            bulk = asyncio.create_task(store.add(slow_items(), {"id": "0", "output": []}, BULK))
            await asyncio.to_thread(began.wait)
            assert await store.can_store(URGENT)
            await store.add([], response(1), URGENT)
            assert await store.conversation("1", URGENT)
            assert not bulk.done()
            may_end.set()
            await bulk
            assert await store.response("0", URGENT)

    asyncio.run(scenario())
