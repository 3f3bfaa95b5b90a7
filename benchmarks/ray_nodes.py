"""A Ray cluster on this machine, which Headway and plain Ray can each join."""

from collections.abc import Iterator
from contextlib import contextmanager

HEAD, OTHER = {"head": 0.001}, {"other": 0.001}
"""Resources that put work on the program's node, and on the last node."""


@contextmanager
def ray_nodes(count: int, cpus: int) -> Iterator[str]:
    """Gives the address of one node or two. Only the last has CPUs."""
    from headway.runtime.ray.internals import load_token
    from headway.testing import Cluster

    with Cluster() as cluster:
        if count == 2:
            cluster.add_node(num_cpus=0, resources={"head": 1})
        cluster.add_node(
            num_cpus=cpus, resources={"other": 1} | ({"head": 1} if count == 1 else {})
        )
        load_token()
        yield cluster.address
