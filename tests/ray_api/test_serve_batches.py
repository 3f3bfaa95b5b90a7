import asyncio

import pytest

FOR_EVER = 3600


def test_each_caller_of_a_batch_generator_streams_its_own_elements(serve):
    @serve.deployment
    class Counter:
        @serve.batch(max_batch_size=2, batch_wait_timeout_s=FOR_EVER)
        async def count(self, ends):
            for n in range(max(ends)):
                yield [(n, len(ends)) if n < end else StopIteration for end in ends]

        async def __call__(self, method, item):
            async for element in getattr(self, method)(item):
                yield element

        async def one_after_another(self):
            streams = [self.count(1), self.count(200)]
            return [len([item async for item in stream]) for stream in streams]

        @serve.batch(max_batch_size=2, batch_wait_timeout_s=FOR_EVER)
        async def breaks(self, items):
            yield items
            raise KeyError("halfway")

    handle = serve.run(Counter.bind())
    streaming = handle.options(stream=True)
    short, long = streaming.remote("count", 1), streaming.remote("count", 3)
    assert (list(short), list(long)) == ([(0, 2)], [(0, 2), (1, 2), (2, 2)])
    assert handle.one_after_another.remote().result() == [1, 200]
    for item, stream in [(item, streaming.remote("breaks", item)) for item in "ab"]:
        assert next(stream) == item
        with pytest.raises(KeyError, match="halfway"):
            next(stream)


def test_batch_functions_take_rays_arguments_and_options(serve, load):
    @serve.deployment
    class Runner:
        async def __call__(self, check):
            return await check()

    async def arguments():
        @serve.batch(max_batch_size=2, batch_wait_timeout_s=FOR_EVER)
        async def join(left, *, right, glue="-"):
            return [f"{a}{glue}{b}" for a, b in zip(left, right, strict=True)]

        return await asyncio.gather(join("a", right="b"), join("c", right="d"))

    async def sized_by_the_first_argument():
        @serve.batch(max_batch_size=5, batch_wait_timeout_s=FOR_EVER, batch_size_fn=sum)
        async def weigh(weights, names):
            return [names] * len(names)

        with pytest.raises(RuntimeError):
            await weigh(6, "too heavy")
        return await asyncio.gather(weigh(2, "a"), weigh(3, "b"))

    async def resized():
        @serve.batch(max_batch_size=100, batch_wait_timeout_s=0)
        async def sizes(items):
            return [len(items)] * len(items)

        sizes.set_max_batch_size(2)
        sizes.set_batch_wait_timeout_s(FOR_EVER)
        return await asyncio.gather(*map(sizes, range(4)))

    async def overlapping():
        barrier, running = asyncio.Barrier(2), []

        @serve.batch(max_batch_size=1, max_concurrent_batches=2)
        async def meet(items):
            running.append(items)
            await barrier.wait()
            seen = len(running)
            await barrier.wait()
            running.remove(items)
            return [seen]

        return await asyncio.gather(*map(meet, range(4)))

    async def a_reader_leaves():
        @serve.batch(max_batch_size=2, batch_wait_timeout_s=FOR_EVER)
        async def repeat(items):
            for _ in range(3):
                yield items
                await asyncio.sleep(0)

        leaving, staying = repeat("a"), repeat("b")
        await anext(leaving)
        await leaving.aclose()
        return [item async for item in staying]

    async def too_many_results():
        @serve.batch
        async def double(items):
            return items + items

        return await double(1)

    handle = serve.run(Runner.bind())
    assert handle.remote(arguments).result() == ["a-b", "c-d"]
    assert handle.remote(sized_by_the_first_argument).result() == [["a", "b"]] * 2
    assert handle.remote(resized).result() == [2] * 4
    assert handle.remote(overlapping).result() == [2] * 4
    assert handle.remote(a_reader_leaves).result() == ["b"] * 3
    with pytest.raises(load("serve.exceptions").RayServeException):
        handle.remote(too_many_results).result()
    for error, options in [
        (ValueError, {"max_batch_size": 0}),
        (TypeError, {"max_batch_size": "2"}),
        (ValueError, {"batch_wait_timeout_s": -1}),
        (TypeError, {"batch_wait_timeout_s": "1"}),
        (TypeError, {"max_concurrent_batches": 1.5}),
        (TypeError, {"batch_size_fn": 1}),
    ]:
        with pytest.raises(error):
            serve.batch(**options)
