"""Starts a runtime in this process, or joins one."""

import os
import resource
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

from headway.exceptions import RaySystemError
from headway.runtime.embedded.client import Client
from headway.runtime.embedded.launcher import Launcher
from headway.runtime.embedded.wire import Connection, connect, read_greeting
from headway.runtime.loop import Loop
from headway.runtime.options import RuntimeOptions
from headway.scheduling.resources import Demand

SHARED_MEMORY = "/dev/shm"
WELCOME_SECONDS = 10


def start(options: RuntimeOptions, namespace: str | None) -> Client:
    _allow_many_files()
    # Only its user can enter it. It holds the sockets and the large values.
    parent = SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else None
    folder = tempfile.mkdtemp(prefix="headway-", dir=parent)
    launcher = Launcher(folder)

    # These load while the launcher starts.
    from headway.machine import usable_cores
    from headway.runtime.embedded.hub import Hub

    gpus = _gpu_names(options.num_gpus)
    cpus = usable_cores() if options.num_cpus is None else options.num_cpus
    total = Demand.of(cpus, len(gpus), options.resources)
    starvation = options.starvation_seconds, options.starvation_share
    loop, address = Loop(), f"{folder}/hub"
    with loop:
        hub = Hub(loop, launcher, address, total, gpus, starvation)
        peer = hub.new_peer()
        client = Client(
            loop,
            lambda client: hub.link_locally(peer, client.handlers),
            address,
            peer.id,
            namespace or f"anonymous-{peer.id:x}",
        )
    client.after_shutdown, client.after_fork = launcher.close, launcher.abandon
    return client


def attach(address: str, namespace: str | None) -> Client:
    _allow_many_files()
    try:
        sock = connect(address)
        sock.settimeout(WELCOME_SECONDS)
        (peer_id,) = read_greeting(sock)
    except (OSError, EOFError) as error:
        raise RaySystemError(
            f"no runtime answers at {address!r} ({error}); give the `address` that headway.init "
            "returned in a program of yours that is still running"
        ) from None
    return _join(sock, address, peer_id, namespace or f"anonymous-{peer_id:x}")


def _join(sock: socket.socket, address: str, peer_id: int, namespace: str) -> Client:
    loop = Loop()
    with loop:
        return Client(
            loop,
            lambda client: Connection(loop, sock, client.handlers, client.hub_lost),
            address,
            peer_id,
            namespace,
        )


def _gpu_names(count: int | None) -> list[str]:
    """As CUDA_VISIBLE_DEVICES spells them. A count past those found gets plain numbers."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        found = [str(n) for n, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    else:
        found = [name for name in visible.split(",") if name and name != "-1"]
    if count is None:
        return found
    return found[: int(count)] if count <= len(found) else [str(n) for n in range(int(count))]


def _allow_many_files() -> None:
    """Each actor, worker and mapped value takes a descriptor, and 1,024 is a common limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
