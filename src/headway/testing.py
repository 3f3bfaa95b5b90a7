"""Real Ray nodes on this machine, for tests. They talk to nothing but loopback."""

import shutil
import tempfile
import time
from collections.abc import Mapping
from typing import Any, Self

from headway.exceptions import InvalidRequest
from headway.runtime import session
from headway.runtime.ray.local_node import LocalNode

__all__ = ["Cluster", "Node"]

_DEFAULTS = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 150 * 2**20}


class Node:
    """A node of a `Cluster`, which starts and stops it."""

    def __init__(self, local: LocalNode) -> None:
        self._local = local

    @property
    def node_id(self) -> str:
        """The node's `NodeID` in `headway.nodes()`. Waits for a node that is still starting."""
        return self._local.started.node_id

    def remaining_processes_alive(self) -> bool:
        """False if a process has died that was not stopped on purpose."""
        return self._local.remaining_processes_alive()

    def any_processes_alive(self) -> bool:
        return self._local.any_processes_alive()


class Cluster:
    """A Ray cluster on this machine. It shuts down at the end of a `with` block, or of the program.

    The cluster uses this user's token, in `~/.ray/auth_token`, which is made if there is none.
    """

    def __init__(
        self, initialize_head: bool = False, head_node_args: Mapping[str, Any] | None = None
    ) -> None:
        self.head_node: Node | None = None
        self.worker_nodes: list[Node] = []
        self._folder: str | None = None
        if initialize_head:
            self.add_node(**(head_node_args or {}))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @property
    def address(self) -> str:
        """The head's address, for `headway.init(address=...)`."""
        return self._head().started.address

    def add_node(self, wait: bool = True, **node_args: Any) -> Node:
        """The first node is the head. A node has one CPU unless `node_args` say otherwise.

        Those are Ray's, such as `num_cpus`, `num_gpus`, `resources` and, for the head,
        `_system_config`. Nodes added without `wait` start side by side: see `wait_for_nodes`.
        """
        self._folder = self._folder or tempfile.mkdtemp(prefix="ray-")
        head = self.address if self.head_node else None
        local = LocalNode(self._folder, head, _DEFAULTS | node_args)
        try:
            if wait:
                _ = local.started
        except BaseException:
            local.stop(graceful=False)
            if not self.list_all_nodes():
                self.shutdown()
            raise
        node = Node(local)
        if self.head_node:
            self.worker_nodes.append(node)
        else:
            self.head_node = node
        return node

    def remove_node(self, node: Node, allow_graceful: bool = True) -> None:
        """Without `allow_graceful`, the node is killed and the head finds out by health checks."""
        if node not in self.list_all_nodes():
            raise InvalidRequest("that node is not in this cluster", "node")
        if node is not self.head_node:
            self.worker_nodes.remove(node)
        elif self._is_joined():
            raise InvalidRequest(
                "this program is attached to the head; call headway.shutdown() first", "node"
            )
        else:
            self.head_node = None
        node._local.stop(graceful=allow_graceful)

    def list_all_nodes(self) -> list[Node]:
        return [node for node in (self.head_node, *self.worker_nodes) if node]

    def wait_for_nodes(self, timeout: float = 30) -> None:
        """Waits until the head counts just the nodes added and not removed, or `TimeoutError`."""
        deadline = time.monotonic() + timeout
        expected = {node.node_id for node in self.list_all_nodes()}
        while (living := self._head().living_nodes()) != expected:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"after {timeout} s the head lacks {len(expected - living)} of this cluster's "
                    f"nodes, and counts {len(living - expected)} others"
                )
            time.sleep(0.05)

    def remaining_processes_alive(self) -> bool:
        """False if a process has died on a node that was not removed."""
        return all(node.remaining_processes_alive() for node in self.list_all_nodes())

    def any_processes_alive(self) -> bool:
        return any(node.any_processes_alive() for node in self.list_all_nodes())

    def shutdown(self) -> None:
        """Leaves no process and no file. A program that has joined is disconnected first."""
        if self._is_joined():
            session.shutdown()
        for node in reversed(self.list_all_nodes()):
            node._local.stop(graceful=False)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self.head_node, self.worker_nodes, self._folder = None, [], None

    def _head(self) -> LocalNode:
        if self.head_node is None:
            raise InvalidRequest("this cluster has no head; call add_node first")
        return self.head_node._local

    def _is_joined(self) -> bool:
        return bool(
            self.head_node
            and session.is_initialized()
            and session.current_backend().address in (self.address, self._head().client_address)
        )
