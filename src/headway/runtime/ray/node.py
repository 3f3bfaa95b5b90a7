"""A Ray node on this machine that talks to nothing but loopback, and ends with this program."""

import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import psutil

from headway.exceptions import RaySystemError
from headway.runtime.cluster import LOOPBACK
from headway.runtime.ray.addresses import CLIENT
from headway.runtime.ray.extra import require_ray

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes 127.0.0.1 the address
    "RAY_USAGE_STATS_ENABLED": "0",
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # its hooks can break the fork that serves a ray:// client
}
_links: set[Connection] = set()
"""To the keepers of running nodes. A node ends when its link is closed."""

_SUPERVISOR = "headway.runtime.ray.node_supervisor"


class Started(NamedTuple):
    node_id: str
    address: str
    pids: dict[str, int]


class LocalNode:
    """Starts in the background. Its processes descend from a keeper: see `keeper`."""

    def __init__(self, folder: str, head: str | None, arguments: Mapping[str, Any]) -> None:
        """Joins the `head` at that address, or is one. `arguments` are those of Ray's nodes."""
        port = arguments.get("ray_client_server_port")
        require_ray(as_client=bool(port))
        self.client_address = f"{CLIENT}{LOOPBACK}:{port}" if port else None
        self._link, theirs = Pipe()
        _links.add(self._link)
        with theirs:
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", _SUPERVISOR, str(theirs.fileno())],
                env=os.environ | _ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # out of the reach of Ctrl-C
            )
        self._link.send((folder, head, dict(arguments)))

    @property
    def node_id(self) -> str:
        return self._started.node_id

    @property
    def address(self) -> str:
        """The head's."""
        return self._started.address

    @property
    def pids(self) -> dict[str, int]:
        """By Ray's names for its processes, such as "raylet"."""
        return self._started.pids

    def wait(self) -> None:
        """Returns once the node has joined. Raises `RaySystemError` if it cannot."""
        _ = self._started

    def living_nodes(self) -> set[str]:
        """The ids of those that the head believes to be alive."""
        self.wait()
        self._link.send(("living_nodes", None))
        return set(self._link.recv())

    def stop(self, *, graceful: bool) -> None:
        """Leaves no process. A graceful node tells the head first; the other kind just vanishes."""
        _links.discard(self._link)
        with self._link, suppress(OSError):  # it has stopped already
            self._link.send(("stop", graceful))
        self._keeper.wait()

    def any_processes_alive(self) -> bool:
        return self._keeper.poll() is None and any(map(is_running, self.pids.values()))

    def remaining_processes_alive(self) -> bool:
        """False if a process has died that was not stopped on purpose."""
        return self._link.closed or all(map(is_running, self.pids.values()))

    @cached_property
    def _started(self) -> Started:
        try:
            reply = self._link.recv()
        except (EOFError, OSError):
            reply = "its process has ended"
        if isinstance(reply, Started):
            return reply
        self.stop(graceful=False)
        raise RaySystemError(f"a Ray node did not start: {reply}")


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _after_fork() -> None:
    """A child must neither stop its parent's nodes nor keep them alive."""
    while _links:
        _links.pop().close()


os.register_at_fork(after_in_child=_after_fork)
