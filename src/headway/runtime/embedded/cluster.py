"""This machine, described as a cluster."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from headway.runtime.cluster import LOOPBACK, ClusterReport, NodeStatus, Usage, resized, usage_of
from headway.scheduling.tasks.autoscaler_demand import Bundles


class OneNode:
    """Implements `Cluster`."""

    def __init__(self, ask: Callable[..., Any], name: str, folder: Path) -> None:
        """`ask` puts a question to the hub. `folder` holds the large values."""
        self._ask = ask
        self._name = name
        self._folder = folder

    def nodes(self) -> list[dict[str, Any]]:
        return [
            {
                "NodeID": self._name,
                "Alive": True,
                "NodeManagerAddress": LOOPBACK,
                "NodeManagerHostname": self._name,
                "Resources": {name: total for name, (_, total) in self._usage().items()},
            }
        ]

    def system_config(self) -> dict[str, Any]:
        return dict(self._ask("system_config"))

    def request(self, bundles: Bundles) -> None:
        self._ask("request", bundles)

    def report(self) -> ClusterReport:
        usage = self._usage()
        node = NodeStatus(
            id=self._name, address=LOOPBACK, hostname=self._name, is_head=True, usage=usage
        )
        pending, requested = self._ask("demand")
        events = [resized({name: total for name, (_, total) in usage.items()})]
        return ClusterReport(nodes=[node], pending=pending, requested=requested, events=events)

    def _usage(self) -> Usage:
        """As in Ray, memory counts as used only if it is reserved, and here nothing reserves it."""
        import psutil  # every worker would load it otherwise

        stored = 0
        for file in self._folder.iterdir():
            with suppress(FileNotFoundError):  # it has just been freed
                stored += file.stat().st_size
        return usage_of(*self._ask("resources")) | {
            "memory": (0.0, float(psutil.virtual_memory().total)),
            "object_store_memory": (float(stored), float(shutil.disk_usage(self._folder).total)),
            f"node:{LOOPBACK}": (0.0, 1.0),
        }
