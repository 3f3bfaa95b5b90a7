"""Cancels tasks in Ray, and tells their workers whether to cancel the children too.

Ray does not tell a task whether its cancellation is recursive, and knows nothing of the children
that its worker holds. So a cancellation that is not leaves a note in the cluster's control store.
"""

from typing import Any

import ray
from ray.experimental import internal_kv

from headway.runtime.ray.promises import NAMESPACE
from headway.runtime.ray.watcher import Watcher


class Canceller:
    """Hold the loop's lock."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._noted: set[str] = set()

    def cancel(self, sent: Any, *, force: bool, recursive: bool) -> None:
        """`sent` is Ray's ref or generator."""
        ref = sent.completed() if isinstance(sent, ray.ObjectRefGenerator) else sent
        key = _key(ref.task_id().hex())
        if recursive:
            self._erase(key)
        elif not (force or key in self._noted):
            self._noted.add(key)
            internal_kv._internal_kv_put(key, b"1", namespace=NAMESPACE)
            self._watcher.watch(ref, lambda *_: self._erase(key))
        ray.cancel(sent, force=force, recursive=recursive)

    def _erase(self, key: str) -> None:
        if key in self._noted:
            self._noted.remove(key)
            internal_kv._internal_kv_del(key, namespace=NAMESPACE)


def spares_children() -> bool:
    """In a task that has been cancelled."""
    key = _key(ray.get_runtime_context().get_task_id())
    return bool(internal_kv._internal_kv_exists(key, namespace=NAMESPACE))


def _key(task_id: str | None) -> str:
    return f"spare-children:{task_id}"
