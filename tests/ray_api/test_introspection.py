"""`get_runtime_context` and `util.state`."""

import os

import pytest

from tests.runtime.conftest import eventually


@pytest.fixture
def state(load, runtime, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", runtime)  # or Ray's state API searches this machine
    return load("util.state")


def test_a_driver_has_a_job_and_a_node_but_no_task(ray):
    context = ray.get_runtime_context()
    assert context.get_node_id() == ray.nodes()[0]["NodeID"]
    assert (context.get_task_id(), context.get_task_name(), context.get_actor_id()) == 3 * (None,)
    assert (context.get_placement_group_id(), ray.get_gpu_ids()) == (None, [])
    with pytest.raises(RuntimeError):
        _ = context.current_actor


def test_a_task_knows_its_names_and_resources(ray):
    @ray.remote
    def look():
        context = ray.get_runtime_context()
        return {
            "program": (context.get_job_id(), context.namespace),
            "worker": context.get_worker_id(),
            "names": (context.get_task_name(), context.get_task_function_name().split(".")[-1]),
            "actor": (context.get_actor_id(), context.get_actor_name()),
            "resources": context.get_assigned_resources(),
            "gpus": (ray.get_gpu_ids(), context.get_accelerator_ids()["GPU"]),
            "cancelled": context.is_canceled(),
        }

    driver = ray.get_runtime_context()
    seen = ray.get(look.options(name="peek", num_gpus=2, resources={"disk": 0.5}).remote())
    assert seen.pop("worker") != driver.get_worker_id()
    assert seen == {
        "program": (driver.get_job_id(), driver.namespace),
        "names": ("peek", "look"),
        "actor": (None, None),
        "resources": {"CPU": 1, "GPU": 2, "disk": 0.5},
        "gpus": ([0, 1], ["0", "1"]),
        "cancelled": False,
    }
    assert ray.get(look.remote())["gpus"] == ([], [])


def test_each_of_many_short_tasks_has_its_own_id(ray):
    own_id = ray.remote(lambda: ray.get_runtime_context().get_task_id())
    refs = [own_id.remote() for _ in range(300)]
    ids = ray.get(refs)
    assert ids == [ref.task_id().hex() for ref in refs]
    assert len(set(ids)) == 300


def test_an_actor_knows_itself_and_whether_it_was_restarted(ray, gate):
    @ray.remote(max_restarts=1, max_task_retries=-1, num_cpus=0.5)
    class Mirror:
        def __init__(self):
            self.id = ray.get_runtime_context().get_actor_id()

        def look(self):
            context = ray.get_runtime_context()
            names = context.get_actor_name(), context.get_task_name()
            restarted = context.was_current_actor_reconstructed
            return self.id, *names, context.get_assigned_resources(), restarted

        def call_id(self):
            return ray.get_runtime_context().get_task_id()

        def call_self(self):
            return [ray.get_runtime_context().current_actor.look.remote()]

        def until_cancelled(self):
            gate.open()
            eventually(ray.get_runtime_context().is_canceled)

    mirror = Mirror.options(name="mirror").remote()
    expected = mirror._actor_id.hex(), "mirror", "Mirror.look", {"CPU": 0.5}
    assert ray.get(ray.get(mirror.call_self.remote())[0]) == (*expected, False)
    assert ray.get(ref := mirror.call_id.remote()) == ref.task_id().hex()

    ref = mirror.until_cancelled.remote()
    gate.wait()
    ray.cancel(ref)
    assert ray.get(mirror.look.remote()) == (*expected, False)

    ray.kill(mirror, no_restart=False)
    eventually(lambda: ray.get(mirror.look.remote()) == (*expected, True))


def test_an_actors_error_says_whether_its_constructor_failed(ray):
    @ray.remote
    class Broken:
        def __init__(self):
            raise KeyError("missing")

        def ping(self):
            pass

    broken = Broken.remote()
    with pytest.raises(ray.exceptions.RayActorError) as caught:
        ray.get(broken.ping.remote())
    assert caught.value.actor_init_failed


def test_actors_and_their_calls_are_listed_with_their_states(ray, state, gate):
    @ray.remote
    class Listed:
        def pid(self):
            return os.getpid()

        def hold(self):
            gate.wait()

    actor = Listed.options(name="listed").remote()
    id, pid, context = actor._actor_id.hex(), ray.get(actor.pid.remote()), ray.get_runtime_context()
    (row,) = state.list_actors(filters=[("name", "=", "listed"), ("STATE", "=", "alive")])
    assert (row.actor_id, row["pid"], row.class_name.split(".")[-1]) == (id, pid, "Listed")
    assert (row.job_id, row.node_id) == (context.get_job_id(), context.get_node_id())
    assert "listed" in ray.util.list_named_actors()
    everywhere = ray.util.list_named_actors(all_namespaces=True)
    assert {"name": "listed", "namespace": context.namespace} in everywhere

    def calls():
        filters = [("actor_id", "=", id), ("type", "=", "ACTOR_TASK")]
        return sorted((row.name, row.state) for row in state.list_tasks(filters=filters))

    held = actor.hold.remote()
    eventually(lambda: calls() == [("Listed.hold", "RUNNING"), ("Listed.pid", "FINISHED")])
    ray.kill(actor)
    eventually(lambda: state.get_actor(id).state == "DEAD")
    eventually(lambda: state.get_task(held).error_type == "ACTOR_DIED")
    assert "listed" not in ray.util.list_named_actors()


def test_tasks_are_listed_with_their_states(ray, state, gate):
    @ray.remote(resources={"disk": 1})
    def step(*_):
        gate.wait()

    def states():
        rows = [state.get_task(ref) for ref in refs]
        return [row and row.state for row in rows]

    ray.get(ray.remote(enable_task_events=False)(lambda: None).options(name="unlisted").remote())
    failed = ray.remote(lambda: 1 / 0).remote()
    refs = [failed, running := step.remote()]
    gate.waiters()
    refs += [step.remote(), step.options(name="last").remote(running)]
    waiting = ["FAILED", "RUNNING", "PENDING_NODE_ASSIGNMENT", "PENDING_ARGS_AVAIL"]
    eventually(lambda: states() == waiting)
    gate.open()
    eventually(lambda: states() == ["FAILED", *3 * ["FINISHED"]])

    assert state.get_task(failed).error_type == "TASK_EXECUTION_EXCEPTION"
    (last,) = state.list_tasks(filters=[("name", "=", "last")], detail=True)
    assert (last.type, last.required_resources) == ("NORMAL_TASK", {"CPU": 1, "disk": 1})
    assert state.list_tasks(filters=[("name", "=", "unlisted")]) == []
    assert state.summarize_tasks()["cluster"]["summary"]["last"]["state_counts"] == {"FINISHED": 1}


def test_nodes_and_placement_groups_are_listed(ray, state):
    id = ray.get_runtime_context().get_node_id()
    (node,) = state.list_nodes(filters=[("state", "!=", "DEAD")])
    assert (node.node_id, node.is_head_node, node.resources_total["CPU"]) == (id, True, 2)

    group = ray.util.placement_group([{"CPU": 1}], name="pair")
    ray.get(group.ready())
    row = state.get_placement_group(group.id.hex())
    assert (row.name, row.state) == ("pair", "CREATED")
    assert [bundle["unit_resources"] for bundle in row.bundles] == [{"CPU": 1}]
    ray.util.remove_placement_group(group)
