"""A Ray node on this machine that talks to nothing but loopback, and ends with this program."""

import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, cast

import psutil

from headway.exceptions import RaySystemError
from headway.runtime.cluster import LOOPBACK
from headway.runtime.ray.preflight import CLIENT_SCHEME, require_ray

_SUPERVISOR = "headway.runtime.ray.node_supervisor"
_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes 127.0.0.1 the address
    "RAY_USAGE_STATS_ENABLED": "0",
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # its hooks can break the fork that serves a ray:// client
}


class StartNode(NamedTuple):
    """The first request to a supervisor. The reply is `NodeStarted`, or an error's text."""

    folder: str
    head: str | None
    """The address of the head to join, or None to be the head."""
    params: dict[str, Any]


class NodeStarted(NamedTuple):
    node_id: str
    address: str
    """The head's address."""
    pids: dict[str, int]
    """By Ray's names for the node's processes, such as "raylet"."""


class ListLivingNodes(NamedTuple):
    """The reply is a set of node ids."""


class StopNode(NamedTuple):
    graceful: bool


NodeRequest = StartNode | ListLivingNodes | StopNode
NodeReply = NodeStarted | str | set[str]

_links: "set[Connection[NodeRequest, NodeReply]]" = set()
"""The pipes to the supervisors of running nodes. A node ends when its pipe is closed."""


class LocalNode:
    """Starts in the background, as the descendants of a `node_supervisor` process."""

    def __init__(self, folder: str, head: str | None, params: Mapping[str, Any]) -> None:
        """`params` are Ray's settings for a node, such as `num_cpus`."""
        port = params.get("ray_client_server_port")
        require_ray(as_client=bool(port))
        self.client_address = f"{CLIENT_SCHEME}{LOOPBACK}:{port}" if port else None
        self._link: Connection[NodeRequest, NodeReply]
        self._link, far_end = Pipe()
        _links.add(self._link)
        with far_end:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", _SUPERVISOR, str(far_end.fileno())],
                env=os.environ | _ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                process_group=0,  # out of the reach of Ctrl-C
            )
        self._link.send(StartNode(folder, head, dict(params)))

    @cached_property
    def started(self) -> NodeStarted:
        """Waits until the node has joined. Raises `RaySystemError` if it cannot."""
        try:
            reply = self._link.recv()
        except (EOFError, OSError):
            reply = "its process has ended"
        if isinstance(reply, NodeStarted):
            return reply
        self.stop(graceful=False)
        raise RaySystemError(f"a Ray node did not start: {reply}")

    def living_nodes(self) -> set[str]:
        _ = self.started
        self._link.send(ListLivingNodes())
        return cast(set[str], self._link.recv())

    def stop(self, *, graceful: bool) -> None:
        """Leaves no process. Only a graceful stop tells the head first."""
        _links.discard(self._link)
        with self._link, suppress(OSError):  # the node has stopped already
            self._link.send(StopNode(graceful))
        self._supervisor.wait()

    def any_processes_alive(self) -> bool:
        return self._supervisor.poll() is None and any(map(is_running, self.started.pids.values()))

    def remaining_processes_alive(self) -> bool:
        """False if a process has died that was not stopped on purpose."""
        return self._link.closed or all(map(is_running, self.started.pids.values()))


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
