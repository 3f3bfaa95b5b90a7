import asyncio
import itertools

import pytest

import headway
from headway import serve
from headway.exceptions import DeadlineExceeded
from headway.runtime.routing import STREAM_WINDOW
from tests.runtime.conftest import embedded_only, eventually

FOR_EVER = 3600


class Endless:
    open = 0

    @headway.batch(max_batch_size=2, batch_wait_timeout_s=FOR_EVER)
    async def count(self, names):
        self.open += 1
        try:
            for step in itertools.count():
                yield [("".join(names), step)] * len(names)
        finally:
            self.open -= 1

    async def open_batches(self):
        return self.open


@pytest.mark.parametrize("device", [None, "cpu"])
@embedded_only
def test_an_urgent_batch_streams_beside_a_bulk_one_and_each_ends_with_its_readers(runtime, device):
    handle = serve.run(serve.deployment(Endless, device=device).bind())
    bulk, urgent = (handle.count.options(stream=True, priority=p) for p in (10, -10))
    a, b = bulk.remote("a"), bulk.remote("b")
    assert next(a) == ("ab", 0)
    c, x, y = bulk.remote("c"), urgent.remote("x"), urgent.remote("y")
    assert next(x) == next(y) == ("xy", 0)
    for stream in a, c, x, y:
        stream.cancel()
    assert [step for _, step in itertools.islice(b, 500)] == list(range(500))
    b.cancel()
    eventually(lambda: handle.open_batches.remote().result() == 0)


def test_an_actors_batches_stream_and_overlap(runtime):
    @headway.remote
    class Pools(Endless):
        def __init__(self):
            self.barrier = asyncio.Barrier(2)

        @headway.batch(max_batch_size=1, max_concurrent_batches=2)
        async def meet(self, items):
            return [await self.barrier.wait()]

    pools = Pools.remote()
    assert sorted(headway.get([pools.meet.remote(n) for n in range(2)])) == [0, 1]
    streams = [pools.count.remote(name) for name in "ab"]
    for stream in streams:
        assert headway.get([next(stream), next(stream)]) == [("ab", 0), ("ab", 1)]
        headway.cancel(stream)
    eventually(lambda: headway.get(pools.open_batches.remote()) == 0)


async def collect(stream):
    items = []
    try:
        async for item in stream:
            items.append(item)
    except KeyError as error:
        items.append(error.args[0])
    return items


def test_a_stream_is_run_again_in_halves_only_until_it_has_sent_a_step():
    @headway.batch(max_batch_size=3, batch_wait_timeout_s=FOR_EVER)
    async def twice(items):
        if "early" in items:
            raise KeyError("at once")
        yield items
        if "late" in items:
            raise KeyError("halfway")
        yield items

    async def main(*items):
        return await asyncio.gather(*map(collect, map(twice, items)))

    assert asyncio.run(main("a", "early", "b")) == [["a", "a"], ["at once"], ["b", "b"]]
    items = "a", "late", "b"
    assert asyncio.run(main(*items)) == [[item, "halfway"] for item in items]


def test_a_stream_waits_for_its_reader_unless_another_item_needs_its_slot():
    made = []

    @headway.batch(max_batch_size=1)
    async def count(ends):
        for step in range(*ends):
            made.append(step)
            yield [step]

    async def main():
        unread = count(1000)
        for _ in range(2000):
            await asyncio.sleep(0)
        assert len(made) == STREAM_WINDOW
        assert await collect(count(2)) == [0, 1]
        assert await collect(unread) == list(range(1000))

    asyncio.run(main())


def test_an_item_that_waits_behind_a_stream_fails_at_its_deadline():
    @headway.batch(max_batch_size=1)
    async def endless(items):
        yield items
        await asyncio.Future()

    async def main():
        first = endless("first")
        await anext(first)
        with headway.urgency(timeout=0.05), pytest.raises(DeadlineExceeded):
            await anext(endless("second"))

    asyncio.run(main())


def test_a_stream_that_is_dropped_unread_frees_its_slot():
    started = asyncio.Event()

    @headway.batch(max_batch_size=1)
    async def echo(items):
        if items == ["stuck"]:
            started.set()
            await asyncio.Future()
        yield items

    async def main():
        stuck = echo("stuck")
        await started.wait()
        del stuck
        return await collect(echo("later"))

    assert asyncio.run(main()) == ["later"]


def test_callers_who_give_different_arguments_get_batches_of_their_own():
    @headway.batch(max_batch_size=4, batch_wait_timeout_s=FOR_EVER)
    async def echo(items, scales=None, **others):
        return [(items, scales, others)] * len(items)

    async def main():
        with pytest.raises(TypeError, match="missing a required argument"):
            await echo(scales=1)
        calls = echo(1, 2), echo(3, a=4, b=5), echo(scales=7, items=6), echo(8, b=0, a=9)
        return await asyncio.gather(*calls)

    scaled, named = ([1, 6], [2, 7], {}), ([3, 8], None, {"a": [4, 9], "b": [5, 0]})
    assert asyncio.run(main()) == [scaled, named] * 2


def test_a_sync_function_can_neither_stream_nor_overlap():
    with pytest.raises(TypeError, match="must be an async def"):
        headway.batch(lambda items: (yield items))
    with pytest.raises(TypeError, match="must be an async def"):
        headway.batch(max_concurrent_batches=2)(lambda items: items)


def test_a_fractional_batch_size_is_rounded_down():
    @headway.batch(max_batch_size=2.5, batch_wait_timeout_s=0.01)
    async def sizes(items):
        return [len(items)] * len(items)

    async def main():
        return await asyncio.gather(*map(sizes, range(4)))

    assert asyncio.run(main()) == [2] * 4
