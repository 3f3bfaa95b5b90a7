"""What stored responses leave on the disk, and what waits for what."""

import asyncio
import random
import re
from contextlib import closing
from threading import Event

import pytest

from headway.exceptions import StorageError
from headway.jobs.store import store_for
from headway.server.responses import database as database_module
from headway.server.responses.database import ResponseDatabase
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
            await store.check_room(URGENT)
            await store.add([], response(1), URGENT)
            assert await store.conversation("1", URGENT)
            assert not bulk.done()
            may_end.set()
            await bulk
            assert await store.response("0", URGENT)

    asyncio.run(scenario())
