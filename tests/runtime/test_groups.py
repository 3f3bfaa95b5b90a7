"""Placement groups on one node, with two CPUs, two GPUs and a disk."""

import os
import pickle

import pytest

import headway
from headway import exceptions
from headway.util import get_placement_group
from headway.util.placement_group import (
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from headway.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.runtime.conftest import eventually

pytestmark = pytest.mark.usefixtures("runtime")

CPU = {"CPU": 1}


@headway.remote
def call(function, *args):
    return function(*args)


@headway.remote
class Caller:
    def call(self, function):
        return function()


def inside(work, group, bundle=-1, **options):
    strategy = PlacementGroupSchedulingStrategy(group, bundle)
    return work.options(scheduling_strategy=strategy, **options)


def free(resource):
    return headway.available_resources().get(resource, 0)


@pytest.mark.parametrize("strategy", ["PACK", "SPREAD", "STRICT_PACK"])
def test_a_group_holds_its_resources_until_it_is_removed(strategy):
    bundles = [CPU, {"CPU": 0.5, "disk": 1}]
    group = headway.util.placement_group(bundles, strategy=strategy)
    assert headway.get(group.ready()) == group == pickle.loads(pickle.dumps(group))
    assert (group.wait(0), group.bundle_specs, group.bundle_count) == (True, bundles, 2)
    row = placement_group_table()[group.id.hex()]
    assert (row["state"], row["strategy"], row["bundles"][1]) == ("CREATED", strategy, bundles[1])
    eventually(lambda: (free("CPU"), free("disk")) == (0.5, 0))
    remove_placement_group(group)
    eventually(lambda: (free("CPU"), free("disk")) == (2, 1))
    assert placement_group_table(group)["state"] == "REMOVED"


def test_a_group_waits_with_its_work_and_those_that_can_never_fit_hold_up_nothing():
    never = [placement_group([CPU] * 2, "STRICT_SPREAD"), placement_group([{"tape": 1}])]
    first = placement_group([CPU])
    assert first.wait(60)
    second = placement_group([CPU] * 2)
    task = call.options(placement_group=second).remote(abs, -1)
    assert headway.get(call.options(scheduling_strategy="SPREAD").remote(abs, -2)) == 2
    assert not second.wait(0.1)
    pending = {each["id"]: each for each in headway.cluster_status()["pending_placement_groups"]}
    assert pending.keys() == {group.id for group in (*never, second)}
    assert (pending[second.id]["strategy"], pending[second.id]["bundles"]) == ("PACK", [CPU] * 2)
    demand = headway.cluster_status()["pending_demand"]
    assert {"CPU": 2} not in [each["resources"] for each in demand]
    remove_placement_group(first)
    assert headway.get(task) == 1
    assert not any(group.wait(0) for group in never)


def test_work_keeps_to_its_bundle_and_other_work_keeps_out(gate):
    group = placement_group([CPU, CPU])
    holder = inside(call, group, 0).remote(gate.wait)
    gate.waiters()
    behind, outside = inside(call, group, 0).remote(int), call.remote(int)
    assert headway.get(inside(call, group).remote(abs, -1)) == 1
    assert headway.wait([behind, outside], timeout=0)[0] == []
    gate.open()
    assert headway.get([holder, behind]) == [None, 0]
    remove_placement_group(group)
    assert headway.get(outside) == 0


def test_urgent_work_goes_first_in_a_bundle(gate, tmp_path):
    def record(letter):
        with (tmp_path / "order").open("a") as file:
            file.write(letter)

    group = placement_group([CPU])
    refs = [inside(call, group).remote(gate.wait)]
    gate.waiters()
    refs += [inside(call, group).remote(record, "n") for _ in range(3)]
    refs += [inside(call, group, priority="interactive").remote(record, "u")]
    gate.open()
    headway.get(refs)
    assert (tmp_path / "order").read_text() == "unnn"


def test_each_bundle_has_its_own_gpu():
    group = placement_group([{"GPU": 1}, {"GPU": 1}])
    seen = [
        inside(call, group, bundle, num_cpus=0, num_gpus=1).remote(
            lambda: os.environ["CUDA_VISIBLE_DEVICES"]
        )
        for bundle in (0, 1)
    ]
    assert sorted(headway.get(seen)) == ["0", "1"]


def test_a_task_can_use_a_group_that_it_is_given_or_makes():
    def use(group=None):
        group = group or placement_group([{"disk": 1}])
        return headway.get(inside(call, group, num_cpus=0).remote(lambda: group.bundle_specs))

    assert headway.get([call.remote(use, placement_group([CPU])), call.remote(use)]) == [
        [CPU],
        [{"disk": 1}],
    ]


def test_removal_ends_a_groups_work_with_a_named_error(gate):
    group, never = placement_group([CPU, CPU]), placement_group([{"tape": 1}])
    actor = inside(Caller, group, 0, num_cpus=1, max_restarts=1).remote()
    held, unborn = actor.call.remote(gate.wait), inside(Caller, never).remote()
    tasks = [inside(call, group, 1).remote(gate.wait) for _ in range(3)]
    tasks += [inside(call, never, num_cpus=0).remote(int), never.ready()]
    gate.waiters(2)
    for each in (group, never, never):
        remove_placement_group(each)
    for ref in (*tasks, inside(call, group).remote(int), group.ready()):
        with pytest.raises(exceptions.TaskPlacementGroupRemoved):
            headway.get(ref)
    with pytest.raises(exceptions.RayActorError):
        headway.get(held)
    for each in (actor, unborn, inside(Caller, group).remote()):
        with pytest.raises(exceptions.ActorDiedError, match=r"(?i)placement group"):
            headway.get(each.call.remote(int))
    eventually(lambda: free("CPU") == 2)


def test_a_name_finds_its_group_until_that_is_removed():
    group = placement_group([CPU], name="pair")
    assert (get_placement_group("pair"), get_placement_group("pair").bundle_specs) == (group, [CPU])
    with pytest.raises(ValueError, match="already named 'pair'"):
        placement_group([CPU], name="pair")
    remove_placement_group(group)
    with pytest.raises(ValueError, match="no placement group is named 'pair'"):
        get_placement_group("pair")


def test_a_programs_groups_end_with_it_unless_detached(runtime, script):
    program = script(
        """
        headway.init(address=sys.argv[1])
        for name, lifetime in (("brief", None), ("lasting", "detached")):
            assert headway.util.placement_group([{"CPU": 1}], name=name, lifetime=lifetime).wait()
        """,
        runtime.address,
    )
    assert program.wait() == 0, program.stdout.read()

    def states():
        return {row["name"]: row["state"] for row in placement_group_table().values()}

    eventually(lambda: states()["brief"] == "REMOVED")
    assert states()["lasting"] == "CREATED"
    eventually(lambda: free("CPU") == 1)


def test_bad_input_is_refused_by_name():
    group = placement_group([CPU, {"disk": 1}])
    refusals = {
        "^bundles must be": lambda: placement_group([{"CPU": 0}]),
        "^bundles must be a list": lambda: placement_group(CPU),
        "at least one bundle": lambda: placement_group([]),
        "^a bundle's GPU must be a fraction": lambda: placement_group([{"GPU": 1.5}]),
        "^strategy must be one of PACK": lambda: placement_group([CPU], "pack"),
        "^lifetime must be": lambda: placement_group([CPU], lifetime="long"),
        "no option bundle_label_selector": lambda: placement_group([CPU], bundle_label_selector=[]),
        "^timeout_seconds must be": lambda: group.wait(-1),
        "^scheduling_strategy must be": lambda: call.options(scheduling_strategy=group),
        "^placement_group must be": lambda: PlacementGroupSchedulingStrategy(group.id),
        "index must be -1, or from 0 to 1": lambda: inside(call, group, 2),
        "-1 with no group": lambda: call.options(placement_group_bundle_index=0).remote(int),
        "capture_child_tasks must be": lambda: PlacementGroupSchedulingStrategy(group, -1, "yes"),
        "not both": lambda: inside(call, group, placement_group=group).remote(int),
        "does not fit": lambda: inside(call, group, 1).remote(int),
        "does not fit in any": lambda: inside(Caller, group, num_cpus=2).remote(),
    }
    for message, slip in refusals.items():
        with pytest.raises(exceptions.InvalidRequest, match=message):
            slip()
