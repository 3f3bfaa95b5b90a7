"""Starts a runtime in this process, or joins one."""

import os
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from headway.exceptions import RaySystemError
from headway.runtime.embedded.client import EmbeddedClient, env_vars
from headway.runtime.embedded.launcher_client import Launcher
from headway.runtime.embedded.transport import Connection, connect, read_greeting
from headway.runtime.loop import Loop
from headway.runtime.options import ProgramOptions, RuntimeOptions
from headway.runtime.rpc.descriptors import allow_many_files, is_shortage, out_of_descriptors
from headway.runtime.session import ANNOUNCEMENT
from headway.scheduling.tasks.resources import ResourceDemand

SHARED_MEMORY = "/dev/shm"
WELCOME_SECONDS = 10
_PREFIX = "headway-"


def start(options: RuntimeOptions, program: ProgramOptions) -> EmbeddedClient:
    variables = env_vars(program.runtime_env)
    allow_many_files()
    # Only its user can enter it. It holds the sockets and the large values.
    folder = tempfile.mkdtemp(prefix=_PREFIX, dir=_parent_folder())
    loop, address = Loop(), f"{folder}/hub"
    with loop:
        launcher = Launcher(loop, Path(folder))

    # These load while the launcher starts.
    from headway.device.machine import usable_cores, visible_gpus
    from headway.runtime.embedded.coordinator import Coordinator

    gpus = _gpu_names(visible_gpus(), options.num_gpus)
    cpus = usable_cores() if options.num_cpus is None else options.num_cpus
    total = ResourceDemand.of(cpus, len(gpus), options.resources)
    with loop:
        hub = Coordinator(loop, launcher, address, total, gpus, options)
        peer = hub.new_peer()
        client = EmbeddedClient(
            loop,
            lambda handlers, lost: hub.link_locally(peer, handlers),
            address,
            peer.id,
            program.namespace or f"anonymous-{peer.id:x}",
            variables,
        )
    client.after_shutdown = launcher.close
    return client


def attach(address: str, options: RuntimeOptions, program: ProgramOptions) -> EmbeddedClient:
    options.refuse_all_but()
    variables = env_vars(program.runtime_env)
    allow_many_files()
    try:
        sock = connect(address, WELCOME_SECONDS)
        (peer_id,) = read_greeting(sock)
    except (OSError, EOFError) as error:
        if is_shortage(error):
            raise out_of_descriptors("join the runtime") from None
        raise RaySystemError(
            f"no runtime answers at {address!r} ({error}); give the `address` that headway.init "
            "returned in a program of yours that is still running"
        ) from None
    loop, namespace = Loop(), program.namespace or f"anonymous-{peer_id:x}"
    with loop:
        link = partial(Connection, loop, sock)
        return EmbeddedClient(loop, link, address, peer_id, namespace, variables)


def announced() -> str | None:
    """Only in this user's own folders, since what a runtime sends is trusted."""
    found = []
    for folder in Path(_parent_folder()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # it is not announced, or has ended
            if folder.lstat().st_uid == os.getuid():
                announced = (folder / ANNOUNCEMENT).stat().st_mtime
                connect(f"{folder}/hub", WELCOME_SECONDS).close()
                found.append((announced, f"{folder}/hub"))
    return max(found)[1] if found else None


def _parent_folder() -> str:
    return SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else tempfile.gettempdir()


def _gpu_names(found: list[str], count: int | None) -> list[str]:
    """As CUDA_VISIBLE_DEVICES spells them. A count past those found gets plain numbers."""
    if count is None:
        return found
    return found[: int(count)] if count <= len(found) else [str(n) for n in range(int(count))]
