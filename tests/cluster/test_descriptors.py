"""A node that was started with the usual soft limit on descriptors."""

import resource

import headway
from headway.testing import Cluster


def test_a_worker_raises_its_limit_so_that_a_port_in_it_takes_a_full_queue():
    @headway.remote
    def connections():
        from headway.server.transport.capacity import max_connections

        return max_connections()

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        cluster = Cluster(initialize_head=True)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    with cluster:
        headway.init(cluster.address)
        assert headway.get(connections.remote()) > 1024
        headway.shutdown()
