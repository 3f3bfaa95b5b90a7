"""Queues, actor pools and graphs carry urgency."""

import asyncio
import time

import pytest

import headway
from headway.dag import InputNode, MultiOutputNode
from headway.exceptions import ActorDiedError, DeadlineExceeded
from headway.scheduling.backlog import Backlog
from headway.scheduling.starvation import Starvation
from headway.util import ActorPool
from headway.util.queue import Queue
from tests.runtime.conftest import embedded_only, eventually

PRIORITIES = ["bulk", "normal", "interactive", "normal"]


def test_a_queue_serves_items_and_waiters_in_order_of_urgency(runtime):
    shared = Queue(maxsize=4)
    for index, priority in enumerate(PRIORITIES):
        with headway.urgency(priority):
            shared.put(index)

    async def waiting(call):
        tasks = []
        for index, priority in enumerate(PRIORITIES):
            with headway.urgency(priority):
                tasks.append(asyncio.create_task(call(index)))
        await asyncio.sleep(0)
        with headway.urgency(100):  # which starts after all those calls
            shared.qsize()
        return tasks

    async def scenario():
        putters = await waiting(lambda index: shared.put_async(f"late {index}"))
        assert [shared.get() for _ in range(8)] == [
            *(2, "late 2", 1, 3, "late 1", "late 3", 0, "late 0")
        ]
        await asyncio.gather(*putters)
        getters = await waiting(lambda _: shared.get_async())
        shared.put_nowait_batch("abcd")
        assert await asyncio.gather(*getters) == ["d", "b", "a", "c"]

    asyncio.run(scenario())


@embedded_only
def test_a_wait_that_ends_early_takes_no_item(runtime):
    shared = Queue()
    shared.qsize()
    with headway.urgency(timeout=0.05), pytest.raises(DeadlineExceeded):
        shared.get()
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(shared.get_async(), 0.05))
    shared.put("kept")
    assert shared.get() == "kept"
    shared.shutdown(force=True)
    with pytest.raises(ActorDiedError, match="shut down"):
        shared.get()


@embedded_only
def test_thousands_of_waiters_do_not_keep_out_a_put(runtime):
    shared = Queue()

    async def scenario():
        getters = asyncio.gather(*(shared.get_async() for _ in range(1500)))
        await asyncio.sleep(0)
        shared.put_nowait_batch(range(1500))
        return await getters

    assert asyncio.run(scenario()) == list(range(1500))


def test_a_backlog_shares_among_tenants_and_starves_no_priority():
    backlog = Backlog(Starvation(seconds=10, share=0.25))
    for item in ("a1", "a2", "a3", "b1", "b2"):
        backlog.push(item, 0, item[0], now=0)
    assert [backlog.pop(now=0) for _ in range(5)] == ["a1", "b1", "a2", "b2", "a3"]
    for item in range(10):
        backlog.push(f"bulk {item}", 10, "", now=0)
        backlog.push(item, 0, "", now=5)
    assert backlog.pop(now=9) == 0
    assert [backlog.pop(now=11) for _ in range(5)] == ["bulk 0", 1, 2, 3, "bulk 1"]


@headway.remote
class Recorder:
    def __init__(self):
        self.count = 0

    def record(self, gate=None):
        """The call's place among the actor's calls, and its priority."""
        if gate:
            gate.wait()
        self.count += 1
        return self.count, headway.current_urgency().priority


def record(actor, gate):
    return actor.record.remote(gate)


@embedded_only
def test_a_pools_waiting_calls_go_in_order_of_urgency_and_keep_it(runtime, gate):
    pool = ActorPool([Recorder.remote()])
    pool.submit(record, gate)
    gate.waiters()
    for priority in PRIORITIES:
        with headway.urgency(priority):
            pool.submit(record, None)
    with headway.urgency("bulk", timeout=0.001) as hurried:
        pool.submit(record, None)
    eventually(lambda: time.monotonic() > hurried.deadline)
    gate.open()
    assert [pool.get_next() for _ in range(5)] == [(1, 0), (5, 10), (3, 0), (2, -10), (4, 0)]
    with pytest.raises(DeadlineExceeded):
        pool.get_next()


@embedded_only
def test_an_urgent_reader_lifts_the_pools_call_that_it_waits_for(runtime):
    pool = ActorPool([])
    for priority in ("bulk", "normal"):
        with headway.urgency(priority):
            pool.submit(record, None)
    with headway.urgency("interactive"), pytest.raises(ValueError, match="no actors"):
        pool.get_next()
    pool.push(Recorder.remote())
    assert [pool.get_next()[0] for _ in range(2)] == [1, 2]


@embedded_only
def test_a_pool_survives_a_function_that_makes_no_call(runtime):
    pool = ActorPool([Recorder.remote()])
    with pytest.raises(TypeError, match="must return a ref"):
        pool.submit(lambda actor, value: value, 1)
    assert list(pool.map(record, [None])) == [(1, 0)]


@embedded_only
def test_a_graphs_nodes_take_the_urgency_of_execute_unless_they_have_their_own(runtime):
    urgency_of = headway.remote(lambda *_: headway.current_urgency())
    with headway.urgency("bulk"), InputNode() as given:
        own = urgency_of.options(priority=3).bind(given)
        graph = MultiOutputNode([urgency_of.bind(own), own, Recorder.bind().record.bind()])
    with headway.urgency("interactive", tenant="acme", timeout=600) as wanted:
        refs = graph.execute(None)
    inherited, kept, (_, priority) = headway.get(refs)
    assert (inherited, kept.priority, kept.tenant, priority) == (wanted, 3, "acme", -10)


@embedded_only
def test_a_compiled_graph_runs_as_the_graph_does_and_indexes_its_arguments(runtime):
    @headway.remote
    class Divider:
        @headway.method(num_returns=2)
        def divide(self, a, b=10):
            return divmod(a, b)

    divider = Divider.remote()
    with InputNode() as given:
        quotient, remainder = divider.divide.bind(given[0])
        compiled = MultiOutputNode([remainder, quotient]).experimental_compile(enable_asyncio=True)
    assert headway.get(compiled.execute(42)) == [2, 4]
    assert headway.get(asyncio.run(compiled.execute_async(17))) == [7, 1]
    compiled.teardown()


@embedded_only
def test_a_graph_may_be_deeper_than_pythons_stack(runtime):
    increment, node = headway.remote(lambda number: number + 1), 0
    for _ in range(3000):
        node = increment.bind(node)
    assert headway.get(node.execute()) == 3000


@embedded_only
def test_dynamic_returns_come_from_async_methods_and_are_retried(runtime, tmp_path):
    @headway.remote
    class Source:
        @headway.method(num_returns="dynamic")
        async def count(self):
            yield 1
            raise KeyError

    @headway.remote(num_returns="dynamic", retry_exceptions=True)
    def flaky():
        yield 1
        if not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise KeyError
        yield 2

    assert headway.get(list(headway.get(flaky.remote()))) == [1, 2]
    made, failed = headway.get(Source.remote().count.remote())
    assert headway.get(made) == 1
    with pytest.raises(KeyError):
        headway.get(failed)
