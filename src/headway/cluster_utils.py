"""`headway.testing.Cluster`, with the arguments that it has in `ray.cluster_utils`."""

from collections.abc import Mapping
from typing import Any

from headway import testing
from headway.runtime.api import init

__all__ = ["Cluster"]


class Cluster(testing.Cluster):
    """The cluster always ends with its program, so `shutdown_at_exit` changes nothing."""

    def __init__(
        self,
        initialize_head: bool = False,
        connect: bool = False,
        head_node_args: Mapping[str, Any] | None = None,
        shutdown_at_exit: bool = True,
    ) -> None:
        super().__init__(initialize_head, head_node_args)
        if connect:
            self.connect()

    @property
    def gcs_address(self) -> str:
        return self.address

    def connect(self, namespace: str | None = None) -> None:
        """Joins this program to the cluster."""
        init(self.address, namespace=namespace, ignore_reinit_error=True)
