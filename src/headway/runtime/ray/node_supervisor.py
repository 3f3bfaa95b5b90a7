"""The process that starts one local Ray node, and ends all of it when told to or when orphaned.

Ray reads its environment and settings once in a process, so each node needs a fresh one.
"""

import os
import shutil
import socket
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from headway.runtime.cluster import LOOPBACK
from headway.runtime.ray.internals import RayNode, accepts_setting
from headway.runtime.ray.local_node import (
    ListLivingNodes,
    NodeReply,
    NodeRequest,
    NodeStarted,
    StartNode,
    StopNode,
    is_running,
)
from headway.runtime.ray.preflight import FAIR_LEASE_CONFIG

_PRELOAD = {"preload_python_modules": ["headway.runtime.ray.client"]}
"""A worker then imports Headway before it takes a task, which would otherwise wait for that."""
_GRACE_SECONDS = 5


def main(link: "Connection[NodeReply, NodeRequest]") -> None:
    os.set_inheritable(link.fileno(), False)
    request = link.recv()
    assert isinstance(request, StartNode)
    try:
        try:
            node = _start(request)
        except Exception as error:  # Ray's errors have no common class
            link.send(str(error).strip().partition("\n")[0])
        else:
            _serve(link, node)
    except (EOFError, ConnectionError):  # the parent has died without stopping the node
        _kill_descendants()
        shutil.rmtree(request.folder, ignore_errors=True)
    finally:
        _kill_descendants()


def _start(request: StartNode) -> RayNode:
    params = {"min_worker_port": 0, "max_worker_port": 0, **request.params}
    params |= {"node_ip_address": LOOPBACK, "temp_dir": request.folder}
    if request.head is None:
        config = dict(params.get("_system_config") or {})
        for name, value in config.items():
            if not accepts_setting(name, value):
                raise ValueError(
                    f"_system_config has {name}={value!r:.60}, which Ray does not accept"
                )
        params["_system_config"] = FAIR_LEASE_CONFIG | _PRELOAD | config
        params["no_monitor"] = not params.get("autoscaling_config")
    else:
        params |= {"gcs_address": request.head, "include_log_monitor": False, "webui": ""}
        # Ray takes the first names that are free, so nodes that start together would share them.
        for name in ("raylet_socket_name", "plasma_store_socket_name"):
            params[name] = f"{request.folder}/{name[:6]}-{os.getpid()}"
    node = RayNode(params, is_head=request.head is None)
    if port := params.get("ray_client_server_port"):
        _await_client_server(node, port)
    return node


def _await_client_server(node: RayNode, port: int) -> None:
    while node.is_intact():
        with suppress(ConnectionRefusedError), socket.create_connection((LOOPBACK, port)):
            return
        time.sleep(0.05)
    raise RuntimeError(f"nothing came to serve ray:// on port {port}")


def _serve(link: "Connection[NodeReply, NodeRequest]", node: RayNode) -> None:
    pids = node.pids()
    link.send(NodeStarted(node.node_id, node.gcs_address, pids))
    while True:
        match link.recv():
            case ListLivingNodes():
                link.send(node.living_nodes())
            case StopNode(graceful):
                _kill_descendants(first=pids["raylet"] if graceful else None)
                return


def _kill_descendants(first: int | None = None) -> None:
    """`first` gets SIGTERM, and time to exit, before the rest are killed."""
    found = set(psutil.Process().children(recursive=True))
    if first is not None:
        with suppress(psutil.Error):
            psutil.Process(first).terminate()
            psutil.Process(first).wait(_GRACE_SECONDS)
    # Each process is suspended first, or it could start a child that its death would hide.
    frozen: set[psutil.Process] = set()
    while fresh := found - frozen:
        for process in fresh:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        frozen |= fresh
        found.update(psutil.Process().children(recursive=True))
    for process in frozen:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    while any(is_running(process.pid) for process in frozen):
        time.sleep(0.005)
    psutil.wait_procs(psutil.Process().children())


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
    os._exit(0)  # Ray's clients would spend seconds looking for the head
