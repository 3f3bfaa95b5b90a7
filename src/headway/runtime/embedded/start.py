"""Starts a runtime in this process, or joins one."""

import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import cast

from headway.exceptions import InvalidRequest, RaySystemError
from headway.runtime.embedded.client import EmbeddedClient, check_program
from headway.runtime.embedded.launcher_client import LauncherClient
from headway.runtime.embedded.object_store import SharedMemoryStore
from headway.runtime.embedded.spill_folder import create_spill_folder
from headway.runtime.loop import Loop
from headway.runtime.options import ProgramOptions, RuntimeOptions
from headway.runtime.rpc.descriptors import allow_many_files, is_shortage, out_of_descriptors
from headway.runtime.rpc.object_files import create_store, set_capacity
from headway.runtime.rpc.sockets import SocketLink, connect, read_handshake
from headway.runtime.session import ANNOUNCEMENT
from headway.scheduling.tasks.resources import ResourceDemand

SHARED_MEMORY = "/dev/shm"
MEMORY_SHARE = 0.3
"""The store's default capacity, of the memory that is available at the start, as in Ray."""
FILE_SYSTEM_SHARE = 0.9
"""The most of /dev/shm that the store takes by default. The runtime keeps other files there."""
CONNECT_SECONDS = 10
_PREFIX = "headway-"
_SOCKET = "sock"
"""The coordinator's, whose path is the runtime's address. A socket's path must be short."""


def start(options: RuntimeOptions, program: ProgramOptions) -> EmbeddedClient:
    check_program(program)  # before anything starts
    allow_many_files()
    spill_folder = create_spill_folder(options.object_spilling_directory)
    # The folder holds the sockets and the object store. Only its user can enter it.
    folder = tempfile.mkdtemp(prefix=_PREFIX, dir=_parent_folder())
    create_store(Path(folder), spill_folder.path if spill_folder else None)
    loop, address = Loop(), f"{folder}/{_SOCKET}"
    with loop:
        launcher = LauncherClient(loop, Path(folder))

    # Imported here, so that these load while the launcher starts.
    from headway.device.machine import available_memory, usable_cores, visible_gpus
    from headway.runtime.embedded.coordinator import Coordinator

    room = shutil.disk_usage(folder).total * FILE_SYSTEM_SHARE
    capacity = options.object_store_memory or min(available_memory() * MEMORY_SHARE, room)
    set_capacity(Path(folder), int(min(capacity, 2**62)))
    gpus = _gpu_names(visible_gpus(), options.num_gpus)
    cpus = usable_cores() if options.num_cpus is None else options.num_cpus
    total = ResourceDemand.of(cpus, len(gpus), options.resources)
    with loop:
        coordinator = Coordinator(loop, launcher, address, total, gpus, options)
        link, peer = coordinator.link_locally, coordinator.local_peer
        client = EmbeddedClient(loop, link, address, peer.id, program)
    clean_up = ExitStack()
    if spill_folder:
        clean_up.callback(spill_folder.remove)
    clean_up.callback(cast(SharedMemoryStore, client.objects.store).files.close)
    clean_up.callback(launcher.close)
    client.after_shutdown = clean_up.close
    return client


def attach(address: str, options: RuntimeOptions, program: ProgramOptions) -> EmbeddedClient:
    options.refuse_all_but()
    check_program(program)  # before anything starts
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
        client = EmbeddedClient(loop, partial(SocketLink, loop, sock), address, peer_id, program)
    client.after_shutdown = cast(SharedMemoryStore, client.objects.store).files.close
    return client


def announced() -> str | None:
    """This user's announced runtime, if there is one. Another user's messages could not be trusted.

    Raises `InvalidRequest` if there are several, since work sent to the wrong one would succeed.
    """
    found = []
    for folder in Path(_parent_folder()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # the runtime is not announced, or has ended
            if folder.lstat().st_uid == os.getuid():
                label = (folder / ANNOUNCEMENT).read_text(errors="replace")
                connect(f"{folder}/{_SOCKET}", CONNECT_SECONDS).close()
                found.append((label, f"{folder}/{_SOCKET}"))
    if len(found) > 1:
        choices = "".join(f'\n  address="{address}"  {label}' for label, address in sorted(found))
        raise InvalidRequest(
            f'address="auto" found {len(found)} running servers; choose one:{choices}', "address"
        )
    return found[0][1] if found else None


def _parent_folder() -> str:
    return SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else tempfile.gettempdir()


def _gpu_names(found: list[str], count: int | None) -> list[str]:
    """As CUDA_VISIBLE_DEVICES spells them. A count past those found gets plain numbers."""
    if count is None:
        return found
    return found[: int(count)] if count <= len(found) else [str(n) for n in range(int(count))]
