"""The process that starts one local Ray node, and ends all of it when told to or when orphaned.

Ray reads its environment and settings once in a process, so each node needs a fresh one.
"""

import json
import logging
import os
import shutil
import socket
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil
from ray._private import node as ray_node
from ray._private.accelerators import tpu
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.parameter import RayParams
from ray._raylet import Config
from ray.core.generated.gcs_pb2 import GcsNodeInfo

from headway.runtime.cluster import LOOPBACK
from headway.runtime.ray.node import Started, is_running
from headway.runtime.ray.settings import TAKING_TURNS

_FAREWELL_SECONDS = 5


class _Node(ray_node.Node):
    def start_api_server(self, **_: object) -> None:
        """Even with the dashboard off, that process asks cloud metadata addresses who hosts it."""


def main(link: Connection) -> None:
    os.set_inheritable(link.fileno(), False)
    folder, head, arguments = link.recv()
    try:
        try:
            node = _start(folder, head, arguments)
        except Exception as error:  # Ray's have no common class
            link.send(str(error).strip().partition("\n")[0])
        else:
            _serve(link, node)
    except (EOFError, ConnectionError):  # the program has ended without a word
        _kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        _kill_descendants()


def _start(folder: str, head: str | None, arguments: dict[str, Any]) -> _Node:
    logging.getLogger("ray").setLevel(logging.ERROR)
    # Without these, Ray runs the light agent of its plain install, which serves no HTTP.
    sys.modules["ray.dashboard.optional_deps"] = None  # type: ignore[assignment]
    tpu._get_tpu_metadata = lambda key: None  # on a machine with TPUs, it too would ask the cloud
    settings = {"min_worker_port": 0, "max_worker_port": 0, **arguments}
    settings |= {"node_ip_address": LOOPBACK, "temp_dir": folder}
    if head is None:
        config = dict(settings.get("_system_config") or {})
        for name, value in config.items():
            _check_setting(name, value)
        ensure_token_if_auth_enabled()
        settings["_system_config"] = TAKING_TURNS | config
        settings["no_monitor"] = not settings.get("autoscaling_config")
    else:
        settings |= {"gcs_address": head, "include_log_monitor": False, "webui": ""}
        # Ray takes the first names that are free, so nodes that start together would share them.
        for name in ("raylet_socket_name", "plasma_store_socket_name"):
            settings[name] = f"{folder}/{name[:6]}-{os.getpid()}"
    node = _Node(RayParams(**settings), head=head is None, shutdown_at_exit=False)
    if port := settings.get("ray_client_server_port"):
        _await_client_server(node, port)
    return node


def _await_client_server(node: _Node, port: int) -> None:
    while node.remaining_processes_alive():
        with suppress(ConnectionRefusedError), socket.create_connection((LOOPBACK, port)):
            return
        time.sleep(0.05)
    raise RuntimeError(f"nothing came to serve ray:// on port {port}")


def _check_setting(name: str, value: object) -> None:
    """Ray's only check ends the process, and a head that ends so is awaited for half a minute."""
    if (child := os.fork()) == 0:
        os.closerange(1, 3)
        Config.initialize(json.dumps({name: value}))
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        raise ValueError(f"_system_config has {name}={value!r:.60}, which Ray does not accept")


def _serve(link: Connection, node: Any) -> None:
    pids = {name: process.pid for name, process in node.live_processes()}
    link.send(Started(node.node_id, node.gcs_address, pids))
    while True:
        match link.recv():
            case "living_nodes", _:
                living = node.get_gcs_client().get_all_node_info(state_filter=GcsNodeInfo.ALIVE)
                link.send([id.hex() for id in living])
            case "stop", graceful:
                _kill_descendants(first=pids["raylet"] if graceful else None)
                return


def _kill_descendants(first: int | None = None) -> None:
    """`first` is asked to leave, and waited for, before the rest are killed."""
    found = set(psutil.Process().children(recursive=True))
    if first is not None:
        with suppress(psutil.Error):
            psutil.Process(first).terminate()
            psutil.Process(first).wait(_FAREWELL_SECONDS)
    # Each is frozen first, or it could start a child that its death would hide from us.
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
