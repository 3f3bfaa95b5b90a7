"""Starts a runtime in this process, or joins one."""

import os
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from headway.exceptions import RaySystemError
from headway.runtime.embedded.client import EmbeddedClient, env_vars
from headway.runtime.embedded.launcher_client import LauncherClient
from headway.runtime.embedded.transport import SocketLink, connect, read_handshake
from headway.runtime.loop import Loop
from headway.runtime.options import ProgramOptions, RuntimeOptions
from headway.runtime.rpc.descriptors import allow_many_files, is_shortage, out_of_descriptors
from headway.runtime.session import ANNOUNCEMENT
from headway.scheduling.tasks.resources import ResourceDemand

SHARED_MEMORY = "/dev/shm"
CONNECT_SECONDS = 10
_PREFIX = "headway-"
_SOCKET = "sock"
"""The coordinator's, whose path is the runtime's address. A socket's path must be short."""


def start(options: RuntimeOptions, program: ProgramOptions) -> EmbeddedClient:
    env_vars(program.runtime_env)  # refuses what is not supported, before anything starts
    allow_many_files()
    # The folder holds the sockets and the object store. Only its user can enter it.
    folder = tempfile.mkdtemp(prefix=_PREFIX, dir=_parent_folder())
    loop, address = Loop(), f"{folder}/{_SOCKET}"
    with loop:
        launcher = LauncherClient(loop, Path(folder))

    # Imported here, so that these load while the launcher starts.
    from headway.device.machine import usable_cores, visible_gpus
    from headway.runtime.embedded.coordinator import Coordinator

    gpus = _gpu_names(visible_gpus(), options.num_gpus)
    cpus = usable_cores() if options.num_cpus is None else options.num_cpus
    total = ResourceDemand.of(cpus, len(gpus), options.resources)
    with loop:
        coordinator = Coordinator(loop, launcher, address, total, gpus, options)
        link, peer = coordinator.link_locally, coordinator.local_peer
        client = EmbeddedClient(loop, link, address, peer.id, program)
    client.after_shutdown = launcher.close
    return client


def attach(address: str, options: RuntimeOptions, program: ProgramOptions) -> EmbeddedClient:
    options.refuse_all_but()
    env_vars(program.runtime_env)  # refuses what is not supported, before anything starts
    allow_many_files()
    try:
        sock = connect(address, CONNECT_SECONDS)
        peer_id = read_handshake(sock).peer_id
    except (OSError, EOFError) as error:
        if is_shortage(error):
            raise out_of_descriptors("join the runtime") from None
        raise RaySystemError(
            f"no runtime answers at {address!r} ({error}); give the `address` that headway.init "
            "returned in a program of yours that is still running"
        ) from None
    loop = Loop()
    with loop:
        return EmbeddedClient(loop, partial(SocketLink, loop, sock), address, peer_id, program)


def announced() -> str | None:
    """The latest announced runtime of this user. Another user's messages could not be trusted."""
    found = []
    for folder in Path(_parent_folder()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # the runtime is not announced, or has ended
            if folder.lstat().st_uid == os.getuid():
                announced = (folder / ANNOUNCEMENT).stat().st_mtime
                connect(f"{folder}/{_SOCKET}", CONNECT_SECONDS).close()
                found.append((announced, f"{folder}/{_SOCKET}"))
    return max(found)[1] if found else None


def _parent_folder() -> str:
    return SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else tempfile.gettempdir()


def _gpu_names(found: list[str], count: int | None) -> list[str]:
    """As CUDA_VISIBLE_DEVICES spells them. A count past those found gets plain numbers."""
    if count is None:
        return found
    return found[: int(count)] if count <= len(found) else [str(n) for n in range(int(count))]
