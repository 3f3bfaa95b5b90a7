"""Placement groups and detached actors, on clusters that grow."""

import pytest

import headway
from headway.runtime.session import current_backend
from headway.testing import Cluster
from headway.util import placement_group, placement_group_table, remove_placement_group
from tests.runtime.conftest import eventually

CPU = {"CPU": 1}


@pytest.fixture
def nodes():
    with Cluster(initialize_head=True, head_node_args={"num_cpus": 2}) as cluster:
        yield cluster


def grow(cluster, count, **node_args):
    added = [cluster.add_node(wait=False, **node_args) for _ in range(count)]
    cluster.wait_for_nodes(60)
    return [node.node_id for node in added]


def pending():
    return {group["id"] for group in headway.cluster_status()["pending_placement_groups"]}


def nodes_of(group):
    headway.get(group.ready())
    placed = placement_group_table(group)["bundles_to_node_id"]
    return [placed[index] for index in range(group.bundle_count)]


def test_groups_become_ready_as_the_cluster_grows_to_nine_nodes(nodes):
    headway.init(address=nodes.address)
    groups = [placement_group([CPU]) for _ in range(4)]
    ready, _ = headway.wait([group.ready() for group in groups], num_returns=2)
    assert pending() == {group.id for group in groups if group not in headway.get(ready)}
    assert len(pending()) == 2
    grow(nodes, 1, num_cpus=2)
    assert headway.get([group.ready() for group in groups]) == groups

    groups = [placement_group([CPU]) for _ in range(7)]
    refs = [group.ready() for group in groups]
    for added, total in ((3, 3), (4, 7)):
        assert len(pending()) == 7 - total + added
        grow(nodes, added)
        headway.wait(refs, num_returns=total)
    assert len({nodes_of(group)[0] for group in groups}) == 7
    assert (len(nodes.list_all_nodes()), pending()) == (9, set())


def test_each_strategy_places_its_bundles_and_their_work(nodes):
    headway.init(address=nodes.address)
    apart = placement_group([CPU, CPU | {"tape": 1}], "STRICT_SPREAD")
    assert not apart.wait(0.1)
    expected = [nodes.head_node.node_id, *grow(nodes, 1, num_cpus=2, resources={"tape": 1})]
    assert nodes_of(apart) == expected
    where = headway.remote(lambda: current_backend().node).options(placement_group=apart)
    tasks = [where.options(placement_group_bundle_index=index).remote() for index in (0, 1)]
    assert headway.get(tasks) == expected
    remove_placement_group(apart)

    cases = [
        ("PACK", 2, 1),
        ("PACK", 3, 2),
        ("STRICT_PACK", 2, 1),
        ("SPREAD", 2, 2),
        ("SPREAD", 3, 2),
    ]
    for strategy, bundles, used in cases:
        eventually(lambda: headway.available_resources().get("CPU") == 4)
        group = placement_group([CPU] * bundles, strategy)
        assert len(set(nodes_of(group))) == used, (strategy, bundles)
        remove_placement_group(group)
    never = [placement_group([CPU] * 3, each) for each in ("STRICT_PACK", "STRICT_SPREAD")]
    assert placement_group([CPU] * 4).wait(60)
    assert pending() == {group.id for group in never}


def test_a_detached_actor_outlives_its_program_and_starts_one_that_waits_for_a_node(nodes, script):
    program = script(
        """
        headway.init(address=sys.argv[1], namespace="shared")

        @headway.remote(resources={"tape": 1})
        class Reader:
            def where(self):
                return headway.runtime.session.current_backend().node

        @headway.remote
        class Parent:
            def start_child(self):
                self.child = Reader.remote()

            def ask(self):
                return headway.get(self.child.where.remote())

        parent = Parent.options(name="parent", lifetime="detached").remote()
        headway.get(parent.start_child.remote())
        """,
        nodes.address,
    )
    assert program.wait() == 0, program.stdout.read()
    headway.init(address=nodes.address)
    with pytest.raises(ValueError, match="no actor is named 'parent'"):
        headway.get_actor("parent")
    parent = headway.get_actor("parent", namespace="shared")
    headway.get(parent.start_child.remote())
    answer = parent.ask.remote()
    assert headway.wait([answer], timeout=0.1)[0] == []
    added = grow(nodes, 1, resources={"tape": 1})
    assert [headway.get(answer)] == added
