"""Refs, arrays, errors and serializers."""

import asyncio
import io
from contextvars import ContextVar

import numpy as np
import pytest

from tests.runtime.conftest import eventually


def test_stored_arrays_are_read_only_and_on_a_64_byte_boundary(ray):
    arrays = [np.ones(size, np.uint8) for size in (2049, 48_001, 1_000_001)]
    same = ray.remote(lambda value: value)
    stored = [*ray.get([ray.put(array) for array in arrays]), *ray.get(ray.put(arrays))]
    stored.append(ray.get(same.remote(arrays[-1])))
    assert {(array.ctypes.data % 64, array.flags.writeable) for array in stored} == {(0, False)}


def test_a_ref_gives_its_id_and_an_asyncio_future(ray):
    invert = ray.remote(lambda number: 1 / number)

    async def outcomes():
        futures = [invert.remote(number).as_future() for number in (2, 0)]
        assert all(isinstance(future, asyncio.Future) for future in futures)
        await asyncio.wait(futures)
        return futures[0].result(), futures[1].exception()

    half, error = asyncio.run(outcomes())
    assert half == 0.5
    assert isinstance(error, ZeroDivisionError)
    ref = ray.put(1)
    assert (ref.binary().hex(), ref.is_nil()) == (ref.hex(), False)
    assert ray.ObjectRef[int]


def test_a_task_error_tells_of_its_cause(ray):
    @ray.remote
    def look_up():
        return {}["tide"]

    with pytest.raises(ray.exceptions.RayTaskError) as caught:
        ray.get(look_up.remote())
    error = caught.value
    assert (type(error.cause), error.cause.args) == (KeyError, ("tide",))
    assert isinstance(error.as_instanceof_cause(), KeyError)


def test_a_generator_says_whether_it_has_more(ray, gate):
    @ray.remote
    def count():
        gate.wait()
        yield 1

    refs = count.remote()
    assert (refs.next_ready(), refs.is_finished()) == (False, False)
    gate.open()
    eventually(refs.next_ready)
    assert not refs.is_finished()
    assert ray.get(next(refs)) == 1
    eventually(refs.is_finished)
    assert not refs.next_ready()


def test_dynamic_returns_are_one_ref_to_many(ray):
    @ray.remote(num_returns="dynamic")
    def count(limit, *, fails=False):
        yield from (np.full(20_000 * number + 1, number) for number in range(limit))
        if fails:
            raise KeyError(limit)

    ref = count.remote(3)
    assert isinstance(ref, ray.ObjectRef)
    assert len(ray.get(ref)) == 3
    first = ray.remote(lambda refs: [ray.get(each)[0] for each in refs])
    assert ray.get(first.remote(ref)) == [0, 1, 2]
    assert not list(ray.get(count.remote(0)))
    *made, failed = ray.get(count.remote(2, fails=True))
    assert [array[0] for array in ray.get(made)] == [0, 1]
    with pytest.raises(KeyError):
        ray.get(failed)


def test_work_may_have_no_result_and_a_method_dynamic_ones(ray, tmp_path):
    @ray.remote
    class Log:
        def __init__(self):
            self.lines = []

        @ray.method(num_returns=0)
        def add(self, line):
            self.lines.append(line)

        def read(self, *, start):
            yield from self.lines[start:]

    touch = ray.remote(num_returns=0)(lambda: (tmp_path / "ran").touch())
    assert touch.remote() is None
    eventually((tmp_path / "ran").exists)
    log = Log.remote()
    assert [log.add.remote(line) for line in "abc"] == [None] * 3
    refs = ray.get(log.read.options(num_returns="dynamic").remote(start=1))
    assert ray.get(list(refs)) == ["b", "c"]


def test_a_serializer_carries_what_cannot_be_pickled(ray):
    class Account:
        def __init__(self, balance):
            # Not a lock: once Ray Serve has run in a process, Ray can pickle those.
            self.balance, self.user = balance, ContextVar("user")

    account = Account(5)
    can, (failure,) = ray.util.inspect_serializability(lambda: account, print_file=io.StringIO())
    assert (can, failure.obj, failure.parent) == (False, account.user, account)
    assert failure.path[-2:] == ("account", "user")
    ray.util.register_serializer(Account, serializer=lambda a: a.balance, deserializer=Account)
    try:
        assert ray.get(ray.remote(lambda nested: nested[0].balance).remote([account])) == 5
        assert ray.util.inspect_serializability(account, print_file=io.StringIO()) == (True, set())
    finally:
        ray.util.deregister_serializer(Account)
    ray.util.deregister_serializer(Account)
    with pytest.raises(TypeError):
        ray.put(account)
