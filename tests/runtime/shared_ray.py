"""One connection to Ray for the whole contract suite, since a new one would need new workers."""

import gc
import secrets
from contextlib import contextmanager

import ray

import headway
from headway.runtime import session
from headway.runtime.placement import Group
from headway.runtime.ray.client import RayClient
from tests.runtime.conftest import MACHINE, eventually, free_resources


class SharedRay:
    def __init__(self, address):
        self._address = address

    @contextmanager
    def program(self):
        """A client of its own, whose work ends with it as a program's does."""
        client = RayClient(
            self._address, secrets.token_hex(8), (10, 0.05), is_fixed=True, disconnect=lambda: None
        )
        session.use_backend(client)
        try:
            yield session.Context(self._address)
        finally:
            self._end_work(client)
            headway.shutdown()
            gc.collect()

    def _end_work(self, client):
        with client.loop:
            for job in set(client.dispatcher.scheduler.producers.values()):
                client.dispatcher.stop(job)
        for actor in ray._private.state.actors().values():
            if actor["State"] != "DEAD" and actor["Name"] != "promises":
                ray._private.worker.global_worker.core_worker.kill_actor(
                    ray.ActorID.from_hex(actor["ActorID"]), True
                )
        for id, group in client.groups.table().items():
            if group["state"] != "REMOVED":
                client.groups.remove(Group(id, []))
        whole = {"CPU": MACHINE["num_cpus"], "GPU": MACHINE["num_gpus"], **MACHINE["resources"]}
        eventually(lambda: free_resources() == whole)
