"""How many threads a replica's libraries may use."""

import os

from headway import serve
from tests.runtime.conftest import embedded_only


@serve.deployment(ray_actor_options={"num_gpus": None})
def threads():
    return os.environ.get("OMP_NUM_THREADS")


@embedded_only
def test_only_a_replica_that_takes_turns_on_a_device_keeps_every_core(runtime):
    variants = {
        "plain": threads,
        "wide": threads.options(ray_actor_options={"num_cpus": 2}),
        "device": threads.options(device="cpu"),
    }
    handles = [
        serve.run(each.bind(), name=name, route_prefix=None) for name, each in variants.items()
    ]
    assert [handle.remote().result() for handle in handles] == ["1", "2", None]
