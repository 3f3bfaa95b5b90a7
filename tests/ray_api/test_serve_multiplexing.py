import asyncio
import os

import pytest


def test_a_replica_loads_each_model_once_and_unloads_the_least_recently_used(serve):
    class Model:
        def __init__(self, name, events):
            self.name, self.events = name, events

        def __del__(self):
            if self.events is not None:
                self.events.append(f"-{self.name}")
            self.events = None

    @serve.deployment(max_ongoing_requests=10)
    class Host:
        def __init__(self, inner):
            self.events, self.inner = [], inner

        @serve.multiplexed(max_num_models_per_replica=2)
        async def model(self, model_id):
            self.events.append(f"+{model_id}")
            await asyncio.sleep(0.01)
            if model_id == "missing":
                raise KeyError(model_id)
            return Model(model_id, self.events)

        async def __call__(self):
            return (await self.model(serve.get_multiplexed_model_id())).name

        async def load(self, *args):
            await self.model(*args)

        def log(self):
            return " ".join(self.events)

        def ids(self):
            yield serve.get_multiplexed_model_id()
            yield self.inner.remote().result()

        @serve.batch(max_batch_size=4, batch_wait_timeout_s=3600)
        async def batched(self, items):
            return [(serve.get_multiplexed_model_id(), sorted(items))] * len(items)

    @serve.deployment
    def inner():
        return serve.get_multiplexed_model_id()

    handle = serve.run(Host.bind(inner.bind()))
    a, b, c, missing = (handle.options(multiplexed_model_id=id) for id in [*"abc", "missing"])
    assert [each.result() for each in [a.remote() for _ in range(3)]] == ["a"] * 3
    assert [each.remote().result() for each in (b, a, c, a)] == list("baca")
    assert handle.log.remote().result() == "+a +b -b +c"
    for _ in range(2):
        with pytest.raises(KeyError):
            missing.remote().result()
    assert handle.log.remote().result().endswith("+c -c +missing +missing")
    for error, args in [(ValueError, [""]), (TypeError, [1]), (TypeError, ["a", "b"])]:
        with pytest.raises(error):
            handle.load.remote(*args).result()
    assert list(a.ids.options(stream=True).remote()) == ["a", ""]
    batched = [each.batched.remote(n) for n, each in enumerate([a, b, a, b])]
    assert [each.result() for each in batched] == [("a", [0, 2]), ("b", [1, 3])] * 2

    async def load(model_id): ...

    for error, misuse in [
        (TypeError, lambda: serve.multiplexed(max_num_models_per_replica="1")),
        (ValueError, lambda: serve.multiplexed(max_num_models_per_replica=0)),
        (TypeError, lambda: serve.multiplexed(lambda model_id: None)),
        (RuntimeError, lambda: asyncio.run(serve.multiplexed(load)("a"))),
    ]:
        with pytest.raises(error):
            misuse()
    assert serve.get_multiplexed_model_id() == ""


def test_a_model_whose_replica_stays_busy_is_loaded_on_another(serve, gate):
    @serve.multiplexed
    async def load(model_id):
        return os.getpid()

    @serve.deployment(num_replicas=2, max_ongoing_requests=1)
    async def host():
        pid = await load(serve.get_multiplexed_model_id())
        await asyncio.to_thread(gate.wait)
        return pid

    handle = serve.run(host.bind()).options(multiplexed_model_id="a")
    held = [handle.remote() for _ in range(2)]
    pids = gate.waiters(2)
    gate.open()
    assert {each.result() for each in held} == set(pids)
