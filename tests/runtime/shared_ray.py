"""One connection to Ray for the whole contract suite, since a new one would need new workers."""

import gc
import os
import secrets
import signal
from contextlib import contextmanager, suppress

import ray

import headway
from headway.deployments.control.system_actors import CONTROLLER, find_actor
from headway.runtime import session
from headway.runtime.placement import PlacementGroupHandle
from headway.runtime.ray.client import RayClient
from tests.runtime.conftest import MACHINE, eventually, free_resources


class SharedRay:
    def __init__(self, address):
        self._address = address

    @contextmanager
    def program(self):
        """A client of its own, whose work ends with it as a program's does."""
        client = RayClient(self._address, secrets.token_hex(8), (10, 0.05), is_fixed=True)
        session.use_backend(client)
        try:
            yield session.Context(self._address)
        finally:
            self._end_work(client)
            headway.shutdown()
            gc.collect()

    def _end_work(self, client):
        with client.loop:
            for task in set(client.dispatcher.scheduler.producers.values()):
                client.dispatcher.stop(task)
        for actor in filter(None, map(find_actor, (CONTROLLER, "gateway"))):
            client.kill(actor, no_restart=True)  # a signal would only restart them
        eventually(_kill_actors)  # the controller may replace one as it goes
        for id, group in client.groups.table().items():
            if group["state"] != "REMOVED":
                client.groups.remove(PlacementGroupHandle(id, []))
        whole = {"CPU": MACHINE["num_cpus"], "GPU": MACHINE["num_gpus"], **MACHINE["resources"]}
        eventually(lambda: free_resources() == whole)


def _kill_actors():
    """Returns whether none was left."""
    actors = ray._private.state.actors().values()
    living = [each for each in actors if each["State"] != "DEAD" and each["Name"] != "promises"]
    for actor in living:
        try:
            worker = ray._private.worker.global_worker.core_worker
            worker.kill_actor(ray.ActorID.from_hex(actor["ActorID"]), True)
        except ray.exceptions.ActorHandleNotFoundError:
            if actor["Pid"]:
                with suppress(ProcessLookupError):
                    os.kill(actor["Pid"], signal.SIGKILL)
    return not living
