"""`ray.util`'s queue and actor pool, and `ray.dag`."""

import asyncio
import queue
from types import SimpleNamespace

import pytest


def test_a_queue_has_a_limit_timeouts_batches_and_async_forms(ray, load):
    queues = load("util.queue")
    shared = queues.Queue(maxsize=2)
    assert (shared.empty(), shared.full(), shared.maxsize) == (True, False, 2)
    for attempt in (shared.get_nowait, lambda: shared.get(timeout=0.01)):
        with pytest.raises(queues.Empty):
            attempt()
    with pytest.raises(ValueError, match="timeout"):
        shared.get(timeout=-1)
    shared.put(None)
    with pytest.raises(queues.Full):
        shared.put_nowait_batch([1, 2])
    with pytest.raises(queue.Empty):
        shared.get_nowait_batch(2)
    shared.put_nowait_batch([1])
    assert (shared.full(), shared.qsize(), shared.size(), len(shared)) == (True, 2, 2, 2)
    for attempt in (shared.put_nowait, lambda item: shared.put(item, timeout=0.01)):
        with pytest.raises(queue.Full):
            attempt(2)
    assert shared.get_nowait_batch(2) == [None, 1]

    async def round_trip():
        with pytest.raises(queues.Empty):
            await shared.get_async(timeout=0.01)
        return await asyncio.gather(shared.get_async(), shared.put_async("tide"))

    assert asyncio.run(round_trip()) == ["tide", None]
    producer = ray.remote(lambda shared: [shared.put(number) for number in range(9)]).remote(shared)
    assert [shared.get() for _ in range(9)] == list(range(9))
    ray.get(producer)
    actor = shared.actor
    shared.shutdown()
    assert shared.actor is None
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(actor.qsize.remote())


def test_a_pool_spreads_calls_over_its_actors(ray, gate):
    @ray.remote
    class Inverter:
        def invert(self, number):
            if number == 8:
                gate.wait()
            return 1 / number

    def invert(actor, number):
        return actor.invert.remote(number)

    first, second = Inverter.remote(), Inverter.remote()
    pool = ray.util.ActorPool([first])
    assert pool.pop_idle() is first
    assert (pool.pop_idle(), pool.has_free(), pool.has_next()) == (None, False, False)
    pool.submit(invert, 1)
    pool.push(first)
    pool.push(second)
    with pytest.raises(ValueError, match="already"):
        pool.push(first)
    assert pool.get_next() == 1
    with pytest.raises(StopIteration):
        pool.get_next()

    pool.submit(invert, 8)
    pool.submit(invert, 2)
    assert not pool.has_free()
    with pytest.raises(TimeoutError):
        pool.get_next(timeout=0.01)
    assert pool.get_next_unordered() == 0.5
    pool = ray.util.ActorPool([first])
    pool.submit(invert, 8)
    with pytest.raises(TimeoutError):
        pool.get_next(timeout=0.01, ignore_if_timedout=True)
    assert not pool.has_next()
    gate.open()

    pool = ray.util.ActorPool([first, second])
    pool.submit(invert, 0)
    with pytest.raises(ZeroDivisionError):
        pool.get_next()
    pool.submit(invert, 5)  # `map` drops what is unread
    assert list(pool.map(invert, [1, 2, 4, 8, 10])) == [1, 0.5, 0.25, 0.125, 0.1]
    assert sorted(pool.map_unordered(invert, [1, 2, 4])) == [0.25, 0.5, 1]
    assert pool.has_free()


def test_results_can_be_read_as_they_finish(ray):
    double = ray.remote(lambda number: 2 * number)
    refs = [double.remote(number) for number in range(5)]
    assert sorted(ray.util.as_completed(refs, chunk_size=2)) == [0, 2, 4, 6, 8]
    assert set(ray.util.as_completed(refs, yield_obj_refs=True)) == set(refs)
    results = ray.util.map_unordered(double, range(5), backpressure_size=2, chunk_size=1)
    assert sorted(results) == [0, 2, 4, 6, 8]


def test_a_graph_of_tasks_runs_each_node_once_on_its_input(ray, load, tmp_path):
    dag = load("dag")
    add = ray.remote(lambda a, b=0: a + b)
    total = ray.remote(lambda nested: sum(ray.get(nested["refs"])))

    @ray.remote
    def once():
        (tmp_path / "ran").mkdir()
        return 1

    shared = once.bind()
    assert ray.get(total.bind({"refs": [add.bind(shared, b=shared), shared]}).execute()) == 3
    with dag.InputNode() as given:
        whole = dag.MultiOutputNode(
            [add.bind(given, 1), add.options(name="twice").bind(given, given)]
        )
    assert [ray.get(whole.execute(number)) for number in (5, ray.put(7))] == [[6, 10], [8, 14]]
    with dag.InputNode() as given:
        named = add.bind(given["x"], given["y"])
    assert ray.get([named.execute(x=1, y=2), named.execute({"x": 3, "y": 4})]) == [3, 7]
    with dag.InputNode() as given:
        attribute = add.bind(given.x)
    assert ray.get([attribute.execute(SimpleNamespace(x=9)), attribute.execute(x=8)]) == [9, 8]
    with dag.InputNode() as given:
        indexed = add.bind(given[0], given[1])
    assert ray.get([indexed.execute(1, 2), indexed.execute([3, 4])]) == [3, 7]


def test_a_graph_calls_a_bound_actor_in_the_order_of_binding(ray, load):
    dag = load("dag")

    @ray.remote
    class Counter:
        def __init__(self, count):
            self.count = count

        def add(self, number):
            self.count += number
            return self.count

    bound = Counter.bind(ray.remote(lambda: 10).bind())
    with dag.InputNode() as given:
        bound.add.bind(1)
        graph = bound.add.options(name="last").bind(given)
    assert ray.get([graph.execute(100), graph.execute(200)]) == [111, 211]

    running = Counter.bind(0).execute()
    with dag.InputNode() as given:
        graph = running.add.bind(running.add.bind(given))
    assert [ray.get(graph.execute(1)) for _ in range(2)] == [2, 6]
