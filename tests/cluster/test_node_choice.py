"""Work that names its node, by id or by label."""

import headway
from headway.cluster_utils import Cluster
from headway.util import state
from headway.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from tests.runtime.conftest import eventually


@headway.remote
def where():
    return headway.get_runtime_context().get_node_id()


def on(node, *, soft=False):
    return where.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft))


def test_work_runs_on_the_node_that_it_names_while_that_lives():
    with Cluster(initialize_head=True, connect=True) as cluster:
        north = cluster.add_node(labels={"zone": "north"})
        ids = [cluster.head_node.node_id, north.node_id]
        pinned = [on(id) for id in ids]
        assert headway.get([task.remote() for _ in range(50) for task in pinned]) == 50 * ids
        labelled = [where.options(label_selector={"zone": zone}) for zone in ("!north", "north")]
        assert headway.get([task.remote() for task in labelled]) == ids

        cluster.remove_node(north)
        eventually(lambda: state.get_node(ids[1]).state == "DEAD")
        assert headway.get(on(ids[1], soft=True).remote()) == ids[0]


def test_an_urgent_task_borrows_its_cpu_on_the_node_of_a_bulk_task(gate):
    with Cluster(initialize_head=True, head_node_args={"num_cpus": 0}, connect=True) as cluster:
        busy = cluster.add_node()
        headway.get(where.remote())
        bulk = headway.remote(lambda: gate.wait()).options(priority="bulk").remote()
        assert headway.get(where.remote()) == busy.node_id
        gate.open()
        headway.get(bulk)
