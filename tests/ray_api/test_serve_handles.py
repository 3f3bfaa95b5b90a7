import asyncio
import os

import pytest

from tests.runtime.conftest import eventually


def test_a_handle_and_its_responses_have_rays_methods_and_errors(ray, serve, load, gate):
    errors, types = load("serve.exceptions"), load("serve.handle")

    @serve.deployment(num_replicas=2)
    class Shop:
        def __call__(self, first=0, second=0):
            return first + second

        def _pid(self, offset=0):
            return os.getpid() + offset

        def fails_in(self, pid):
            return 1 / (pid != os.getpid())

        async def hold(self):
            await asyncio.to_thread(gate.wait)

        async def count(self, until):
            for number in range(until):
                yield number
            if until == 1:
                await self.hold()

    handle = serve.run(Shop.bind())
    assert (handle.deployment_name, handle.app_name) == ("Shop", "default")
    assert types.DeploymentHandle[Shop].__origin__ is type(handle)
    assert handle.__call__.remote(handle.remote(1), second=handle.remote(2)).result() == 3
    assert handle.options(session_id="a").remote(4).result() == 4
    assert handle.is_initialized
    assert handle.running_replicas_populated()
    with pytest.raises(TypeError):
        handle.options(colour="red")
    with pytest.raises(errors.RayServeException, match="nothing"):
        handle.nothing.remote().result()

    response = handle.remote(5)
    assert isinstance(response, types.DeploymentResponse)
    assert ray.get(response._to_object_ref_sync()) == 5
    assert response.request_id != handle.remote().request_id
    assert not response.cancelled()

    held = handle.hold.remote()
    with pytest.raises(TimeoutError):
        held.result(timeout_s=0.01)
    held.cancel()
    assert held.cancelled()
    with pytest.raises(errors.RequestCancelledError):
        held.result()

    count = handle.count.options(stream=True)
    assert [ray.get(ref) for ref in count.remote(2)._to_object_ref_gen_sync()] == [0, 1]
    stream = count.remote(1)
    assert next(stream) == 0
    with pytest.raises(TypeError):
        stream.result()
    with pytest.raises(RuntimeError):
        handle.remote(stream).result()
    stream.cancel()
    assert stream.cancelled()
    with pytest.raises(errors.RequestCancelledError):
        next(stream)

    pids = handle.broadcast("_pid", offset=0).results()
    assert len(set(pids)) == 2
    assert handle._pid.remote().result() in pids
    mixed = handle.broadcast("fails_in", pids[0]).results(return_exceptions=True)
    assert sorted(isinstance(each, ZeroDivisionError) for each in mixed) == [False, True]
    with pytest.raises(TimeoutError):
        handle.broadcast("hold").results(timeout_s=0.01)

    async def main():
        with pytest.raises(TypeError):
            await count.remote(0)
        with pytest.raises(errors.RequestCancelledError):
            await held
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(handle.hold.remote(), 0.01)
        refs = await count.remote(2)._to_object_ref_gen()
        assert [await ref async for ref in refs] == [0, 1]
        assert await (await handle.remote(6)._to_object_ref()) == 6
        return await handle.broadcast("__call__", 7).results_async()

    assert asyncio.run(main()) == [7, 7]
    with pytest.raises(ZeroDivisionError):
        handle.broadcast("fails_in", pids[0]).results()
    gate.open()


def test_a_replicas_hooks_may_be_async(serve, tmp_path):
    @serve.deployment(health_check_period_s=0.1)
    class Hooked:
        async def __init__(self):
            await asyncio.sleep(0)
            self.events = ["made"]

        async def reconfigure(self, user_config, rank):
            self.events.append((user_config, rank.rank))

        async def check_health(self):
            (tmp_path / "checked").touch()

        async def __del__(self):
            (tmp_path / "deleted").touch()

        def __call__(self):
            return self.events

    assert serve.run(Hooked.bind()).remote().result() == ["made", (None, 0)]
    eventually((tmp_path / "checked").exists)
    serve.delete("default")
    eventually((tmp_path / "deleted").exists)
