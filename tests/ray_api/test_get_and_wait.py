import numpy as np
import pytest


def test_get_raises_a_later_refs_error_without_waiting_for_an_earlier_ref(ray, gate):
    slow, failing = ray.remote(lambda: gate.wait()).remote(), ray.remote(lambda: 1 / 0).remote()
    with pytest.raises(ZeroDivisionError):
        ray.get([slow, ray.put(0), failing])
    gate.open()
    assert ray.get([slow, ray.put(0)]) == [None, 0]


def test_a_task_keeps_its_cpus_while_it_gets_a_finished_value(ray, gate, tmp_path):
    @ray.remote(num_cpus=2)
    def read(refs):
        gate.wait()
        total = sum(int(ray.get(ref).sum()) for ref in refs)
        (tmp_path / "read").touch()
        return total

    @ray.remote(num_cpus=2)
    def follow():
        return (tmp_path / "read").exists()

    reading = read.remote([ray.put(np.ones(100_000)) for _ in range(100)])
    gate.waiters()
    following = follow.remote()
    gate.open()
    assert ray.get([reading, following]) == [10_000_000, True]
