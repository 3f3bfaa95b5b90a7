"""The two ways to an actor that the contract suite does not take: a socket, and promises."""

import asyncio
import os
import subprocess
import sys

import numpy as np
import psutil
import pytest

import headway
from headway.exceptions import ActorDiedError, ActorUnavailableError
from headway.runtime.ray import internals, transport
from headway.runtime.session import current_backend


@headway.remote(max_restarts=1)
class Log:
    def __init__(self, holds_threads):
        self.entries = []
        if not holds_threads:
            transport.MAX_HELD_THREADS = 0, 0, 0

    async def add(self, entry):
        self.entries.append(len(entry))
        return entry

    async def read(self):
        return self.entries

    async def stream(self, items):
        for item in items:
            yield item

    async def hang(self, gate):
        await asyncio.to_thread(gate.wait)

    async def die(self):
        os._exit(1)


@pytest.fixture(params=["socket", "promises"])
def log(request, cluster):
    headway.init(cluster.address)
    current_backend().transport.uses_sockets = request.param == "socket"
    return Log.remote(holds_threads=request.param == "socket")


def test_small_values_large_values_and_refs_keep_their_order_through_a_restart(log, gate):
    entries = [[1], np.arange(50_000), [headway.put("inner"), 2], [3, 4, 5]] * 3
    replies = headway.get([log.add.remote(entry) for entry in entries])
    assert headway.get(log.read.remote()) == [1, 50_000, 2, 3] * 3
    assert (replies[5] == entries[5]).all()
    assert headway.get(replies[6][0]) == "inner"
    assert [len(headway.get(ref)) for ref in log.stream.remote(entries)] == [1, 50_000, 2, 3] * 3

    hanging = log.hang.remote(gate)
    gate.waiters()
    log.die.remote()
    with pytest.raises(ActorUnavailableError):
        headway.get(hanging)
    assert headway.get(log.read.remote()) == []
    with pytest.raises(ActorDiedError):
        headway.get(log.die.remote())


def test_small_calls_on_one_node_bypass_ray_and_other_users_are_hung_up_on(cluster, monkeypatch):
    headway.init(cluster.address)
    log = Log.remote(holds_threads=True)
    pid = headway.get(log.__ray_call__.remote(lambda _: os.getpid()))
    monkeypatch.delattr(internals, "submit_call")
    assert headway.get([log.add.remote([n]) for n in range(3)]) == [[0], [1], [2]]

    names = {each.laddr for each in psutil.Process(pid).net_connections("unix")}
    (name,) = (each for each in names if each.startswith("@headway-"))
    if os.geteuid() != 0:
        pytest.skip("only root can connect as another user")
    code = (
        "import os, socket; os.setuid(65534); sock = socket.socket(socket.AF_UNIX); "
        f"sock.connect({chr(0) + name[1:]!r}); print(sock.recv(1))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "b''\n"


def test_a_caller_that_has_closed_its_socket_goes_on_through_ray(cluster, monkeypatch):
    headway.init(cluster.address)
    monkeypatch.setattr(transport, "MAX_LINKS", 1)
    logs = [Log.remote(holds_threads=True) for _ in range(2)]
    for number, log in enumerate(3 * logs):
        assert headway.get(log.add.remote([number])) == [number]
