import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest

from headway import Urgency
from headway.exceptions import Overloaded
from headway.jobs import service
from headway.jobs.records import File, LinePosition, new_file_id
from headway.jobs.sending import LineSender
from headway.jobs.spool import SpooledLine
from headway.jobs.store import store_for
from headway.protocols.openai.batches import BatchBody


def test_one_tenants_unfinished_batches_do_not_shut_another_out(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "MAX_UNENDED", 6)
    monkeypatch.setattr(service.Job, "run", lambda job: asyncio.Event().wait())
    jobs = service.JobService(store_for(tmp_path, 0), MagicMock())

    async def fill(tenant, room):
        file = File(id=new_file_id(), tenant=tenant, filename="in", purpose="batch", bytes=0)
        jobs.store.add_file(file)
        body = BatchBody(input_file_id=file.id, endpoint="/v1/completions")
        for _ in range(room):
            await jobs.create(body, Urgency(tenant=tenant))
        with pytest.raises(Overloaded):
            await jobs.create(body, Urgency(tenant=tenant))

    async def both():
        async with jobs.running():
            await fill("first", 6)
            await fill("second", service.ASSURED_UNENDED)

    asyncio.run(both())


def test_nothing_is_kept_for_a_tenant_whose_lines_are_answered():
    model = SimpleNamespace(capacity=8, respond=AsyncMock(return_value=(b"{}", 0)))
    sender = LineSender(SimpleNamespace(models={"model": model}, model=lambda name: model))
    batch = SimpleNamespace(id="batch", tenant="acme", priority=10, endpoint="/v1/completions")
    line = SpooledLine(LinePosition("batch", 1, "a"), b"", "model", b"{}")
    assert asyncio.run(sender.send(batch, line, 1)).tally.completed == 1
    assert not sender._shares
