import asyncio
import os
import threading

import numpy as np
import pytest

import headway
from headway import exceptions, serve
from headway.serve.exceptions import BackPressureError, RequestCancelledError
from tests.runtime.conftest import Gate, embedded_only, eventually

pytestmark = pytest.mark.usefixtures("runtime")


@serve.deployment
class Worker:
    def __init__(self, offset=0):
        self.offset, self.log = offset, []

    def __call__(self, value):
        return value + self.offset

    def run(self, function):
        return function()

    def record(self, label):
        self.log.append(label)
        return "".join(self.log)

    def count(self, until):
        yield from range(until)


@serve.deployment
class Front:
    def __init__(self, back):
        self.back = back

    async def __call__(self, function):
        return await self.back.run.remote(function)

    def blocking(self, function):
        return self.back.run.remote(function).result()

    async def count(self, until):
        async for number in self.back.count.options(stream=True).remote(until):
            yield -number


def test_classes_and_functions_answer_sync_and_async_callers():
    @serve.deployment
    def double(value):
        return 2 * value

    worker, doubler = serve.run(Worker.bind(1)), serve.run(double.bind(), name="other")

    async def main():
        return await asyncio.gather(*(doubler.remote(value=worker.remote(n)) for n in range(50)))

    assert asyncio.run(main()) == [2 * n + 2 for n in range(50)]
    assert serve.get_app_handle("other").remote(4).result() == 8
    assert serve.get_deployment_handle("Worker").remote(np.ones(10**6)).result().sum() == 2e6
    assert headway.get(headway.remote(lambda h: h.remote(1).result()).remote(worker)) == 2


def test_handles_arrive_inside_lists_and_dicts():
    @serve.deployment
    class Sum:
        async def __init__(self, workers, named):
            self.workers = [*workers, named["last"]]
            self.zero = await self(0)

        async def __call__(self, value):
            return sum([await worker.remote(value) for worker in self.workers])

    shared = Worker.bind(100)
    assert serve.run(Sum.bind([Worker.bind(1), shared], {"last": shared})).remote(1).result() == 204
    assert {each["name"] for each in serve.status()["deployments"]} == {"Worker", "Worker_1", "Sum"}


def test_a_stream_crosses_deployments_and_ends_with_its_error():
    front = serve.run(Front.bind(Worker.bind())).count.options(stream=True)
    assert list(front.remote(500)) == [-n for n in range(500)]
    with pytest.raises(TypeError, match="'str' object"):
        list(front.remote("many"))


def test_a_stream_waits_for_its_reader_and_ends_when_it_is_dropped():
    @serve.deployment
    class Endless:
        made, ended = 0, False

        async def __call__(self):
            try:
                while True:
                    self.made += 1
                    yield self.made
            finally:
                self.ended = True

        async def state(self):
            return self.made, self.ended

    handle = serve.run(Endless.bind())
    stream = handle.options(stream=True).remote()
    assert next(stream) == 1
    assert max(handle.state.remote().result()[0] for _ in range(200)) < 100
    del stream
    eventually(lambda: handle.state.remote().result()[1])


@pytest.mark.parametrize("method", ["__call__", "blocking"])
def test_urgency_is_inherited_at_every_hop(method):
    handle = serve.run(Front.bind(Worker.bind())).options(method_name=method)
    task = headway.remote(headway.current_urgency)
    with headway.urgency("bulk", timeout=500, tenant="acme") as urgency:
        assert handle.remote(lambda: headway.get(task.remote())).result() == urgency
    assert handle.options(priority=-3).remote(headway.current_urgency).result().priority == -3
    assert handle.remote(headway.current_urgency).result() == headway.Urgency()


def test_waiting_calls_are_ordered_donated_to_cancelled_and_expired(gate):
    handle = serve.run(Worker.options(max_ongoing_requests=1).bind())
    handle.run.options(tenant="other").remote(gate.wait)
    gate.waiters()
    asks = {"a": "bulk", "b": "bulk", "c": 5, "n": 0, "m": 0, "i": -1}
    calls = {label: handle.record.options(priority=p).remote(label) for label, p in asks.items()}
    with headway.urgency(-2), pytest.raises(TimeoutError):
        calls["b"].result(timeout_s=0)
    calls["m"].cancel()
    with pytest.raises(RequestCancelledError):
        calls["m"].result()
    for priority in (0, -5):  # one is held by the caller, and one reaches the replica
        with pytest.raises(exceptions.DeadlineExceeded):
            handle.record.options(priority=priority, timeout=0.05).remote("x").result()
    gate.open()
    assert calls["a"].result() == "binca"


def test_bulk_calls_cannot_hold_every_slot(gate):
    handle = serve.run(Front.bind(Worker.bind()))
    bulk = [handle.options(priority="bulk").remote(gate.wait) for _ in range(30)]
    gate.waiters()
    assert handle.remote(lambda: "quick").result() == "quick"
    gate.open()
    assert [each.result() for each in bulk] == [None] * 30


def test_max_ongoing_requests_bounds_all_callers_together():
    @serve.deployment(max_ongoing_requests=3)
    class Gauge:
        inside = most = 0

        async def __call__(self):
            self.inside += 1
            self.most = max(self.most, self.inside)
            await asyncio.sleep(0.01)
            self.inside -= 1
            return self.most

    burst = headway.remote(lambda h: max(r.result() for r in [h.remote() for _ in range(20)]))
    handle = serve.run(Gauge.bind())
    assert max(headway.get([burst.remote(handle) for _ in range(2)])) <= 3


def test_a_full_queue_sheds_the_least_urgent_call(gate):
    handle = serve.run(Worker.options(max_ongoing_requests=1, max_queued_requests=1).bind())
    handle.run.remote(gate.wait)
    sent, held = (handle.options(priority="bulk").remote(n) for n in range(2))
    better, surplus = handle.remote(2), handle.remote(3)
    for shed in (held, surplus):
        with pytest.raises(BackPressureError):
            shed.result()
    gate.open()
    assert [sent.result(), better.result()] == [0, 2]


@embedded_only
def test_a_call_goes_to_the_replica_with_least_work_of_its_class_or_better(gate, tmp_path):
    handle = serve.run(Worker.options(num_replicas=2).bind())
    assert len({handle.run.remote(os.getpid).result() for _ in range(10)}) == 2
    headway.remote(lambda: handle.run.remote(gate.wait).result()).remote()  # another caller's
    (busy,) = gate.waiters()
    bulk = Gate(tmp_path / "bulk")
    handle.run.options(priority="bulk").remote(bulk.wait)
    (free,) = bulk.waiters()
    assert {handle.run.remote(os.getpid).result() for _ in range(10)} == {free} != {busy}


def test_cancelling_reaches_all_the_way_down(gate, tmp_path):
    @serve.deployment
    class Sleeper:
        async def run(self, started):
            started()
            try:
                await asyncio.Event().wait()
            finally:
                (tmp_path / "cancelled").touch()

    response = serve.run(Front.bind(Sleeper.bind())).remote(gate.open)
    gate.wait()
    response.cancel()
    with pytest.raises(RequestCancelledError):
        response.result()
    eventually((tmp_path / "cancelled").exists)


def test_sync_methods_run_side_by_side_on_threads():
    @serve.deployment
    class Meeting:
        def __init__(self):
            self.barrier = threading.Barrier(3)

        def __call__(self):
            return self.barrier.wait()

    handle = serve.run(Meeting.bind())
    assert sorted(each.result() for each in [handle.remote() for _ in range(3)]) == [0, 1, 2]


def size(words):
    return sum(map(len, words))


@serve.deployment
class Batched:
    @serve.batch(max_batch_size=8, batch_wait_timeout_s=3600, batch_size_fn=size)
    async def together(self, words):
        if "bad!" in words:
            raise ValueError("a bad word")
        return [(word, len(words)) for word in words]

    async def __call__(self, word):
        return await self.together(word)

    @serve.batch(max_batch_size=20, batch_wait_timeout_s=3600)
    def twenty(self, items):
        return [len(items)] * len(items)


def test_a_batch_fills_from_direct_and_nested_calls_and_an_error_harms_no_other():
    handle = serve.run(Batched.bind())
    pair = [handle.remote("tide"), handle.together.remote("moon")]
    assert [each.result() for each in pair] == [("tide", 2), ("moon", 2)]
    good, bad = handle.remote("good"), handle.remote("bad!")
    assert good.result() == ("good", 1)
    with pytest.raises(ValueError, match="a bad word"):
        bad.result()
    assert [each.result() for each in [handle.twenty.remote(n) for n in range(20)]] == [20] * 20


def test_neither_a_caller_that_leaves_nor_the_size_function_wedges_a_batch():
    handle = serve.run(Batched.bind())
    with pytest.raises(TypeError, match="len"):
        handle.remote(7).result()
    leaving = handle.remote("gone")
    with pytest.raises(TimeoutError):
        leaving.result(timeout_s=0.05)
    leaving.cancel()
    with pytest.raises(RequestCancelledError):
        leaving.result()
    assert handle.remote("complete").result() == ("complete", 1)


def test_misuse_says_what_to_do():
    handle = serve.run(Worker.bind())
    for misuse, error, advice in [
        (lambda: Worker(), TypeError, r"serve.run\(Worker.bind"),
        (lambda: serve.run(Worker), TypeError, "bind the deployment first"),
        (lambda: Worker.bind(1, 2), TypeError, "too many positional"),
        (lambda: Worker.options(num_replicas=0), ValueError, "num_replicas must be"),
        (lambda: Worker.options(placement_group_bundles=[{}]), ValueError, "is not an option"),
        (lambda: Worker.options(ray_actor_options={"name": "w"}), ValueError, "name is not"),
        (lambda: serve.run(Worker.options(user_config=1).bind()), ValueError, "reconfigure"),
        (lambda: serve.run(Worker.bind(), route_prefix="x/"), ValueError, "route_prefix must"),
        (lambda: handle(1), TypeError, r"handle.remote\(...\)"),
        (lambda: handle.options(multiplexed_model_id=7), ValueError, "multiplexed_model_id"),
        (lambda: handle.nothing.remote().result(), AttributeError, "has no method nothing"),
        (lambda: handle.count.remote(1).result(), TypeError, "stream=True"),
        (lambda: list(handle.options(stream=True).remote(1)), TypeError, "not a generator"),
        (lambda: serve.get_app_handle("none"), ValueError, r"the apps are \['default'\]"),
    ]:
        with pytest.raises(error, match=advice):
            misuse()


def test_batches_nest_are_resized_and_take_donations(gate):
    @serve.deployment(max_ongoing_requests=100)
    class Stages:
        def __init__(self):
            self.order = []
            self.outer.set_max_batch_size(1)

        @serve.batch
        async def outer(self, items):
            self.order += items
            await asyncio.to_thread(gate.wait)
            return [await self.inner(*items)]

        @serve.batch
        async def inner(self, items):
            return [self.order[:]]

        async def ping(self): ...

    handle = serve.run(Stages.bind()).options(priority="bulk")
    calls = [handle.outer.remote(n) for n in range(4)]
    gate.waiters()
    with headway.urgency("interactive"), pytest.raises(TimeoutError):
        calls[3].result(timeout_s=0)
    handle.ping.remote().result()
    gate.open()
    assert calls[2].result() == [0, 3, 1, 2]


def test_a_donation_reaches_every_batch_item_that_a_call_awaits(gate):
    @serve.deployment(max_ongoing_requests=100)
    class Gatherer:
        def __init__(self):
            self.order, self.sent = [], 0

        @serve.batch(max_batch_size=1)
        async def record(self, items):
            self.order += items
            await asyncio.to_thread(gate.wait)
            return items

        async def send(self, item):
            self.sent += 1
            await self.record(item)

        async def __call__(self, *items):
            await asyncio.gather(*map(self.send, items))
            return self.order

        async def count(self):
            return self.sent

    handle = serve.run(Gatherer.bind()).options(priority="bulk")
    first, second = handle.remote(0, 1), handle.remote(2, 3)
    gate.waiters()
    eventually(lambda: handle.count.remote().result() == 4)
    with headway.urgency("interactive"), pytest.raises(TimeoutError):
        second.result(timeout_s=0)
    handle.count.remote().result()
    gate.open()
    assert first.result() == [0, 2, 3, 1]


@embedded_only
def test_a_method_may_have_the_name_of_a_handles_own():
    names = ["is_initialized", "running_replicas_populated", "shutdown", "shutdown_async"]
    cls = type("Named", (), dict.fromkeys(names, lambda self: "remote"))
    handle = serve.run(serve.deployment(cls).bind())
    assert [getattr(handle, name).remote().result() for name in names] == ["remote"] * 4


@embedded_only
def test_initial_replicas_out_of_range_are_brought_into_it():
    scaling = {"max_replicas": 1, "initial_replicas": 3}
    serve.run(Worker.options(autoscaling_config=scaling).bind())
    assert len(serve.status()["deployments"][0]["replicas"]) == 1
