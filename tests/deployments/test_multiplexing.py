import asyncio
import os

import pytest

import headway
from headway import exceptions, serve
from tests.runtime.conftest import Gate, embedded_only, eventually


class Model:
    def __init__(self, name, events):
        self.name, self.events = name, events

    def __del__(self):
        if self.events is not None:
            self.events.append(f"-{self.name}")
        self.events = None


def host(capacity, gate=None, **options):
    """The load of the model "slow" waits at the gate."""

    @serve.deployment(max_ongoing_requests=20)
    class Host:
        def __init__(self):
            self.events, self.asked, self.priorities = [], 0, {}

        @serve.multiplexed(max_num_models_per_replica=capacity)
        async def model(self, model_id):
            self.events.append(f"+{model_id}")
            self.priorities[model_id] = headway.current_urgency().priority
            if model_id == "slow":
                await asyncio.to_thread(gate.wait)
            return Model(model_id, self.events)

        async def __call__(self, hold=None):
            self.asked += 1
            await self.model(serve.get_multiplexed_model_id())
            if hold:
                await asyncio.to_thread(hold.wait)
            return os.getpid()

        def blocking(self, model_id):
            return asyncio.run(self.model(model_id)).name

        async def read(self, name):
            return getattr(self, name)

    return serve.run(Host.options(**options).bind())


def call(handle, model, priority, *args, **options):
    return handle.options(multiplexed_model_id=model, priority=priority, **options).remote(*args)


def test_loads_go_by_urgency_and_those_that_nobody_wants_are_dropped(runtime, gate):
    handle = host(10, gate)
    first = call(handle, "slow", "bulk")
    gate.waiters()
    second, cancelled = call(handle, "slow", "bulk"), call(handle, "cancelled", 1)
    queued = [call(handle, model, priority) for model, priority in {"c": 9, "b": 5, "d": 9}.items()]
    eventually(lambda: handle.read.remote("asked").result() == 6)
    for leaving in first, cancelled:
        leaving.cancel()
        with pytest.raises(exceptions.TaskCancelledError):
            leaving.result()
    with pytest.raises(exceptions.DeadlineExceeded):
        call(handle, "expired", 1, timeout=0.05).result()
    call(handle, "urgent", "interactive").result()
    with headway.urgency(-3):
        queued[2].result()
    gate.open()
    assert len({each.result() for each in [second, *queued]}) == 1
    order = list(handle.read.remote("priorities").result().items())
    assert order == [("slow", 10), ("urgent", -10), ("d", -3), ("b", 5), ("c", 9)]
    assert handle.blocking.remote("b").result() == "b"


@embedded_only
def test_bulk_work_does_not_unload_a_model_that_more_urgent_work_is_using(runtime, gate):
    handle = host(1)
    chat = call(handle, "chat", "interactive", gate)
    gate.waiters()
    bulk = call(handle, "index", "bulk")
    eventually(lambda: handle.read.remote("asked").result() == 2)
    assert handle.read.remote("events").result() == ["+chat"]
    gate.open()
    assert chat.result() == bulk.result()
    assert handle.read.remote("events").result() == ["+chat", "-chat", "+index"]


def test_a_starved_load_goes_ahead_and_the_urgent_model_is_unloaded_after_its_last_call(gate):
    with headway.init(starvation_seconds=0.01):
        handle = host(1)
        chat = call(handle, "chat", "interactive", gate)
        gate.waiters()
        call(handle, "index", "bulk").result()
        assert handle.read.remote("events").result() == ["+chat", "+index"]
        gate.open()
        chat.result()
        eventually(lambda: handle.read.remote("events").result()[-1] == "-chat")


def test_every_process_finds_a_models_replica_from_its_first_call(runtime):
    handle = host(2, num_replicas=2, max_ongoing_requests=2)
    homes = {model: call(handle, model, 0).result() for model in "abcd"}
    assert sorted(map(list(homes.values()).count, set(homes.values()))) == [2, 2]

    @headway.remote
    def ask(models):
        responses = [call(handle, model, 0, tenant="other") for model in models]
        return [each.result() for each in responses]

    assert headway.get(ask.remote("aacd")) == [homes[model] for model in "aacd"]


@embedded_only
def test_a_graph_gives_its_nodes_the_model_id_and_a_stopping_replica_unloads(runtime, tmp_path):
    class Marker:
        async def __del__(self):
            Gate(tmp_path / "unloaded").open()

    @serve.multiplexed
    async def load(model_id):
        return Marker()

    @serve.deployment
    async def tag(text):
        await load(serve.get_multiplexed_model_id())
        return text + serve.get_multiplexed_model_id()

    with serve.InputNode() as text:
        graph = tag.bind(tag.bind(text))
    assert serve.run(graph).options(multiplexed_model_id="!").remote("a").result() == "a!!"
    serve.shutdown()
    assert (tmp_path / "unloaded").exists()
