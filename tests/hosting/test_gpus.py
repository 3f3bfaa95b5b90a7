"""Which GPU each replica takes. The GPUs are only names, so no model is loaded."""

import os

import pytest

import headway
from headway.device.lock import DeviceLock
from headway.hosting.process import bind_to_device
from headway.runtime.session import current_backend
from tests.runtime.conftest import embedded_only

pytestmark = pytest.mark.usefixtures("runtime")


def start(device, **options):
    """An actor that does what a replica does, and its GPUs and the one that it takes turns on."""

    @headway.remote(**options)
    class Replica:
        def take(self):
            os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0,1")  # all that the machine has
            lock = DeviceLock(
                current_backend().scratch, bind_to_device(device).replace("auto", "cuda")
            )
            return os.environ["CUDA_VISIBLE_DEVICES"], lock.device.rpartition("-")[2]

    replica = Replica.remote()
    return replica, headway.get(replica.take.remote())


def test_replicas_that_reserve_no_gpu_spread_over_them():
    started = [start("auto"), start("cuda"), start("auto")]
    assert [taken for _, taken in started] == [("0", "0"), ("1", "1"), ("0", "0")]


@embedded_only
@pytest.mark.parametrize(("device", "options"), [("cuda:0", {}), ("auto", {"num_gpus": 1})])
def test_a_gpu_that_was_named_or_reserved_is_avoided(device, options):
    _first, (_, gpu) = start(device, **options)
    _second, taken = start("auto")
    assert (gpu, taken) == ("0", ("1", "1"))


def test_each_takes_the_gpu_that_it_was_assigned_even_if_ray_hides_none():
    variables = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    options = {"num_gpus": 1, "runtime_env": {"env_vars": variables}}
    _replica, (visible, gpu) = start("cuda:0", **options)
    task = headway.remote(lambda: os.environ["CUDA_VISIBLE_DEVICES"]).options(num_gpus=1)
    assert visible == gpu
    assert {gpu, headway.get(task.remote())} == {"0", "1"}
