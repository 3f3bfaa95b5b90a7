"""One connection to Ray for the whole contract suite, since a new one would need new workers."""

import asyncio
import gc
import secrets
from contextlib import contextmanager

import ray

import headway
from headway.runtime import session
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
        while living := _living_actors():  # the controller may replace one as it goes
            asyncio.run(_kill(living))
        whole = {"CPU": MACHINE["num_cpus"], "GPU": MACHINE["num_gpus"], **MACHINE["resources"]}
        eventually(lambda: free_resources() == whole)


def _living_actors():
    actors = ray._private.state.actors().values()
    return [a["ActorID"] for a in actors if a["State"] != "DEAD" and a["Name"] != "promises"]


async def _kill(ids):
    head = ray._private.worker.global_worker.gcs_client
    await asyncio.gather(
        *(head.async_kill_actor(ray.ActorID.from_hex(id), True, True) for id in ids)
    )
