"""Starts a runtime in this process, or joins one."""

import os
import resource
import socket
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from headway.exceptions import RaySystemError
from headway.runtime.embedded.client import EmbeddedClient
from headway.runtime.embedded.launcher import Launcher
from headway.runtime.embedded.wire import Connection, connect, read_greeting
from headway.runtime.loop import Loop
from headway.runtime.options import RuntimeOptions
from headway.runtime.session import ANNOUNCEMENT
from headway.scheduling.resources import Demand

SHARED_MEMORY = "/dev/shm"
WELCOME_SECONDS = 10
_PREFIX = "headway-"


def start(options: RuntimeOptions, namespace: str | None) -> EmbeddedClient:
    _allow_many_files()
    # Only its user can enter it. It holds the sockets and the large values.
    folder = tempfile.mkdtemp(prefix=_PREFIX, dir=_parent_folder())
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
        client = EmbeddedClient(
            loop,
            lambda handlers, lost: hub.link_locally(peer, handlers),
            address,
            peer.id,
            namespace or f"anonymous-{peer.id:x}",
        )
    client.after_shutdown, client.after_fork = launcher.close, launcher.abandon
    return client


def attach(address: str, namespace: str | None) -> EmbeddedClient:
    _allow_many_files()
    address = _announced() if address == "auto" else address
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


def _parent_folder() -> str:
    return SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else tempfile.gettempdir()


def _announced() -> str:
    """Only in this user's own folders, since what a runtime sends is trusted."""
    found = []
    for folder in Path(_parent_folder()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # it is not announced, or has ended
            if folder.lstat().st_uid == os.getuid():
                announced = (folder / ANNOUNCEMENT).stat().st_mtime
                connect(f"{folder}/hub").close()
                found.append((announced, f"{folder}/hub"))
    if not found:
        raise RaySystemError(
            'address="auto" found no `headway serve` of yours running; start one, or leave the '
            "address out"
        )
    return max(found)[1]


def _join(sock: socket.socket, address: str, peer_id: int, namespace: str) -> EmbeddedClient:
    loop = Loop()
    with loop:
        return EmbeddedClient(
            loop,
            partial(Connection, loop, sock),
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
