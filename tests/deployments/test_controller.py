import asyncio
from unittest.mock import AsyncMock

import pytest

from headway import serve
from headway.deployments.control import controller
from headway.deployments.control.system_actors import SavedState
from headway.deployments.graph.build import build
from headway.exceptions import DeploymentFailedError, StorageError
from headway.runtime.session import current_backend
from tests.runtime.conftest import embedded_only

pytestmark = [embedded_only, pytest.mark.usefixtures("runtime")]


def test_a_wait_for_a_new_table_ends_though_nothing_changes(monkeypatch):
    monkeypatch.setattr(controller, "LONG_POLL_SECONDS", 0)

    async def follow():
        idle = controller.Controller(SavedState("idle"))
        first = await idle.poll_table(0)
        assert await idle.poll_table(first.version) is first

    asyncio.run(follow())


def test_nothing_is_kept_of_an_app_that_was_deleted_or_never_started(monkeypatch):
    roll_out = AsyncMock(side_effect=[[], DeploymentFailedError("broken")])
    monkeypatch.setattr(controller.Controller, "_roll_out", roll_out)
    root = serve.deployment(lambda: None).bind()

    async def come_and_go():
        instance = controller.Controller(SavedState("instance"))
        await instance.deploy(build(root, "deleted")[0])
        await instance.delete("deleted")
        with pytest.raises(DeploymentFailedError):
            await instance.deploy(build(root, "broken")[0])
        return instance

    instance = asyncio.run(come_and_go())
    assert [*instance._locks, *instance._reserved_prefixes, *instance._apps] == []


def test_a_save_that_fails_leaves_no_older_state_to_load():
    saved = SavedState("state")
    assert saved.load() is None
    assert saved.save("old")
    (current_backend().scratch / "state.draft").symlink_to("/dev/full")
    assert not saved.save("new")
    with pytest.raises(StorageError):
        saved.load()
    assert saved.save("newer")
    assert saved.load() == "newer"


def test_a_server_that_has_gone_holds_up_one_change(monkeypatch, caplog):
    monkeypatch.setattr(controller, "LONG_POLL_SECONDS", 0)
    monkeypatch.setattr(controller, "SERVER_SYNC_SECONDS", 0.01)

    async def change_twice():
        instance = controller.Controller(SavedState("servers"))
        version = (await instance.poll_table(0)).version
        for name, known in ("killed", 0), ("closed", 0), ("current", version):
            await instance.poll_table(known, name)
        await instance.unregister_server("closed")
        for _ in range(2):
            await instance.wait_for_servers()

    asyncio.run(change_twice())
    assert [record.args for record in caplog.records] == [("killed",)]
