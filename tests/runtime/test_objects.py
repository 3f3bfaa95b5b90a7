import pickle
from pathlib import Path

import numpy as np
import pytest

import headway
from tests.runtime.conftest import embedded_only, eventually

LARGE = 1_000_000


def files(runtime):
    """The embedded runtime's large values."""
    return [path for path in Path(runtime.address).parent.iterdir() if path.is_file()]


@headway.remote
class Keeper:
    def keep(self, value):
        self.value = value

    def give(self):
        return self.value

    def stream(self):
        yield 0
        yield np.ones(LARGE)


@pytest.mark.parametrize("size", [10, LARGE])
def test_nobody_can_change_anothers_array(runtime, size, gate):
    array = np.arange(size)
    ref, summed = headway.put(array), headway.remote(lambda a: gate.wait() or a.sum()).remote(array)
    array[:] = 0
    gate.open()
    assert headway.get(summed) == size * (size - 1) // 2
    with pytest.raises(ValueError, match="read-only"):
        headway.get(ref)[0] = 9
    with pytest.raises(ValueError, match="read-only"):
        headway.get(headway.remote(lambda a: a.fill(9)).remote(ref))
    np.testing.assert_array_equal(headway.get(ref), np.arange(size))


@embedded_only
def test_a_large_array_is_read_without_a_copy_and_outlives_its_ref(runtime):
    ref = headway.put(np.ones(LARGE))
    (path,) = files(runtime)
    array = headway.get(ref)
    assert str(path) in Path("/proc/self/maps").read_text()
    del ref
    eventually(lambda: not files(runtime))
    assert array.sum() == LARGE


@pytest.mark.parametrize("size", [6, LARGE])
def test_a_tensor_is_copied_on_write(runtime, size):
    import torch

    tensor = torch.ones(2, size // 2, dtype=torch.bfloat16).T
    ref = headway.put(tensor)
    headway.get(ref).zero_()
    assert torch.equal(headway.get(ref), tensor)


@embedded_only
def test_every_kind_of_large_value_is_freed_with_its_last_ref(runtime):
    keeper, same = Keeper.remote(), headway.remote(lambda value: value)
    headway.get(keeper.keep.remote(np.ones(LARGE)))
    same.remote(bytes(LARGE))
    refs = [same.remote(np.ones(LARGE)), keeper.give.remote(), list(keeper.stream.remote())[1]]
    assert [array.sum() for array in headway.get(refs)] == [LARGE] * 3
    eventually(lambda: len(files(runtime)) == 3)
    del refs
    eventually(lambda: not files(runtime))


@embedded_only
def test_a_borrower_keeps_an_object_until_it_lets_go_or_dies(runtime):
    keeper = Keeper.remote()
    make = headway.remote(lambda: [headway.put(np.ones(LARGE))]).options(max_calls=1)
    headway.get(keeper.keep.remote(make.remote()))
    assert headway.get(headway.get(keeper.give.remote())[0]).sum() == LARGE
    assert len(files(runtime)) == 1
    headway.kill(keeper)
    eventually(lambda: not files(runtime))


@embedded_only
def test_a_ref_that_a_function_captured_is_freed_with_the_function(runtime):
    def run(ref):
        return headway.get(headway.remote(lambda: headway.get(ref).sum()).remote())

    assert run(headway.put(np.ones(LARGE))) == LARGE
    eventually(lambda: not files(runtime))


def test_a_ref_pickled_by_hand_stays_good(runtime):
    pickled = pickle.dumps(headway.put(np.ones(LARGE)))
    assert headway.get(pickle.loads(pickled)).sum() == LARGE


def test_a_ref_from_an_earlier_runtime_is_named_as_lost():
    with headway.init(num_cpus=1):
        old = headway.put(1)
    with headway.init(num_cpus=1), pytest.raises(headway.exceptions.ObjectLostError):
        headway.get(old)


def test_arrays_of_any_size_are_on_a_64_byte_boundary(runtime):
    same = headway.remote(lambda value: value)
    for sizes in ([1, 3, 100], [1, LARGE + 1, 3]):
        arrays = [np.ones(size, np.uint8) for size in sizes]
        for stored in headway.get([headway.put(arrays), same.remote(arrays)]):
            assert [array.ctypes.data % 64 for array in stored] == [0, 0, 0]
