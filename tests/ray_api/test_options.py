"""The options of tasks and actors, and of `init`."""

import os

import pytest

from tests.runtime.conftest import eventually


def test_a_tasks_variables_are_inherited_and_may_be_overridden(ray, load):
    def read():
        return os.environ.get("COLOUR"), os.environ.get("SHAPE")

    @ray.remote
    class Reader:
        def read(self):
            return read()

    @ray.remote
    def parent():
        child, square = ray.remote(read), {"env_vars": {"SHAPE": "square"}}
        reader = Reader.options(runtime_env=square).remote()
        refs = [child.remote(), child.options(runtime_env=square).remote(), reader.read.remote()]
        return [read(), *ray.get(refs)], ray.get_runtime_context().runtime_env.env_vars()

    variables = {"COLOUR": "teal", "SHAPE": "${HOME}${NOT_SET}/round"}
    runtime_env = load("runtime_env").RuntimeEnv(env_vars=variables)
    seen, reported = ray.get(parent.options(runtime_env=runtime_env).remote())
    assert seen == 2 * [("teal", f"{os.environ['HOME']}/round")] + 2 * [("teal", "square")]
    assert reported == variables
    assert ray.get(ray.remote(read).remote()) == (None, None)


def test_memory_limits_how_many_run_at_once(ray, gate):
    total = ray.cluster_resources()["memory"]

    @ray.remote(memory=int(0.6 * total))
    def hold():
        gate.wait()

    refs = [hold.remote(), hold.remote()]
    gate.waiters()
    assert ray.get(ray.remote(lambda: "a CPU is free").remote()) == "a CPU is free"
    eventually(lambda: ray.available_resources()["memory"] < 0.5 * total)
    assert len(gate.waiters()) == 1
    gate.open()
    assert ray.get(refs) == [None, None]


def test_none_undoes_what_the_decorator_set(ray):
    @ray.remote(num_gpus=64, resources={"absent": 1}, num_returns=2, memory=None)
    def assigned():
        return ray.get_runtime_context().get_assigned_resources()

    plain = assigned.options(num_gpus=None, resources=None, num_returns=None, name="")
    assert ray.get(plain.remote()) == {"CPU": 1}


def test_options_that_change_no_result_are_accepted(ray):
    @ray.remote(enable_task_events=False, max_pending_calls=-1, allow_out_of_order_execution=True)
    class Echo:
        def echo(self, value):
            return value

    one = ray.remote(enable_task_events=False, placement_group="default")(lambda: 1).remote()
    echo = Echo.remote()
    assert ray.get(echo.echo.options(enable_task_events=False).remote(one)) == 1


def test_a_wrong_type_is_a_type_error_and_a_wrong_value_a_value_error(ray):
    actor_class, task = ray.remote(type("Empty", (), {})), ray.remote(lambda: None)
    for options in (
        *({name: 7} for name in ("name", "namespace", "lifetime", "get_if_exists", "runtime_env")),
        *({name: "7"} for name in ("num_cpus", "num_gpus", "memory", "resources", "max_restarts")),
        {"max_concurrency": 1.5},
        {"scheduling_strategy": 7},
        {"runtime_env": {"env_vars": {"A": 7}}},
    ):
        with pytest.raises(TypeError):
            actor_class.options(**options).remote()
    for options in ({"num_returns": 1.5}, {"max_retries": "7"}, {"retry_exceptions": 7}):
        with pytest.raises(TypeError):
            task.options(**options)
    with pytest.raises(TypeError):
        ray.get_actor(7)
    with pytest.raises(TypeError):
        ray.get_actor("name", namespace=7)
    for wrong in (
        lambda: actor_class.options(name="").remote(),
        lambda: task.options(num_cpus=-1),
        lambda: task.options(no_such_option=1),
        lambda: ray.get(7),
        lambda: ray.kill(7),
    ):
        with pytest.raises(ValueError):  # noqa: PT011 - Ray's wording is not part of its API
            wrong()


def test_threads_follow_num_cpus_unless_the_user_sets_them(ray):
    def threads():
        return os.environ["OMP_NUM_THREADS"]

    @ray.remote
    class Worker:
        def threads(self):
            return threads()

    task, own = ray.remote(threads), {"env_vars": {"OMP_NUM_THREADS": "3"}}
    assert [ray.get(task.options(num_cpus=n).remote()) for n in (1, 2, 0.5, 1.5)] == list("1211")
    assert ray.get(task.options(runtime_env=own).remote()) == "3"
    worker = Worker.remote()
    assert ray.get(worker.threads.remote()) == "1"


def test_children_run_in_a_group_that_captures_them(ray, load):
    in_group = load("util.scheduling_strategies").PlacementGroupSchedulingStrategy

    @ray.remote
    def group_id():
        group = ray.util.get_current_placement_group()
        return group and group.id.hex()

    @ray.remote
    def grandchilds_group_id():
        return ray.get(group_id.remote())

    @ray.remote(num_cpus=0)
    def parent():
        children = (
            grandchilds_group_id,
            group_id.options(scheduling_strategy="DEFAULT"),
            group_id.options(scheduling_strategy=in_group(None)),
        )
        own = ray.get_runtime_context().get_placement_group_id()
        return own, *(ray.get(child.remote()) for child in children)

    group = ray.util.placement_group([{"CPU": 1}])
    id = group.id.hex()
    assert ray.util.get_current_placement_group() is None
    captures = parent.options(scheduling_strategy=in_group(group, 0, True))
    assert ray.get(captures.remote()) == (id, id, None, None)
    plain = parent.options(scheduling_strategy=in_group(group))
    assert ray.get(plain.remote()) == (id, None, None, None)
    ray.util.remove_placement_group(group)


def test_work_is_pinned_to_a_node(ray, load):
    on_node = load("util.scheduling_strategies").NodeAffinitySchedulingStrategy
    where = ray.remote(lambda: ray.get_runtime_context().get_node_id())
    (here,), gone = [node["NodeID"] for node in ray.nodes()], ray.NodeID.from_random().hex()
    for options in (
        {"scheduling_strategy": on_node(here, soft=False)},
        {"scheduling_strategy": on_node(gone, soft=True)},
        {"label_selector": {"ray.io/node-id": f"in({gone},{here})", "zone": "!north"}},
        {"resources": {f"node:{ray.util.get_node_ip_address()}": 0.01}},
    ):
        assert ray.get(where.options(**options).remote()) == here

    with pytest.raises(ray.exceptions.TaskUnschedulableError):
        ray.get(where.options(scheduling_strategy=on_node(gone, soft=False)).remote())
    actor_class = ray.remote(type("Lost", (), {"ping": lambda self: None}))
    lost = actor_class.options(scheduling_strategy=on_node(gone, soft=False)).remote()
    with pytest.raises(ray.exceptions.ActorUnschedulableError):
        ray.get(lost.ping.remote())
    with pytest.raises(ValueError, match="node_id"):
        on_node("harbour", soft=False)


def test_nodes_and_resources_have_rays_keys(ray):
    (node,) = ray.nodes()
    own = {"memory", "object_store_memory", f"node:{node['NodeManagerAddress']}"}
    assert {"CPU", "node:__internal_head__", *own} <= node["Resources"].keys()
    assert ray.cluster_resources() == node["Resources"]
    assert own <= ray.available_resources().keys()
    assert (node["Alive"], node["alive"], node["NodeName"]) == (True, True, "127.0.0.1")
    assert node["Labels"] == ray.get_runtime_context().get_node_labels()


def test_init_takes_a_job_config_and_returns_its_address(program):
    lines = program("""
        import os
        config = ray.job_config.JobConfig(
            ray_namespace="shop", runtime_env={"env_vars": {"COLOUR": "teal"}}, metadata={"a": "b"}
        )
        context = ray.init(
            ADDRESS, job_config=config, configure_logging=False, dashboard_port=None, num_gpus=None
        )
        print(context["address"] == context.address_info["gcs_address"] == ADDRESS)
        print(context["node_id"] == ray.get_runtime_context().get_node_id())
        look = lambda: (ray.get_runtime_context().namespace, os.environ["COLOUR"])
        print(*ray.get(ray.remote(look).remote()))
        context.disconnect()
        print(ray.is_initialized())
    """)
    assert lines == ["True", "True", "shop teal", "False"]


def test_a_programs_workers_get_its_working_dir_and_py_modules(program, tmp_path):
    for name, text in {
        "project/local.py": "NAME = 'local'",
        "project/data.txt": "data",
        "library/package/__init__.py": "NAME = 'package'",
        "library/single.py": "NAME = 'single'",
        "library/neighbour.py": "",
        "imported/__init__.py": "",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    lines = program(f"""
        import importlib.util, os, imported
        os.chdir({str(tmp_path)!r})
        modules = ["library/package/", "library/single.py", imported]
        ray.init(ADDRESS, runtime_env={{"working_dir": "project", "py_modules": modules}})

        def look():
            import imported, local, package, single
            names = local.NAME, package.NAME, single.NAME, open("data.txt").read()
            return *names, importlib.util.find_spec("neighbour")

        @ray.remote
        class Parent:
            def look(self):
                return look() + ray.get(ray.remote(look).remote())

        parent = Parent.remote()
        print(*ray.get(parent.look.remote()))
    """)
    assert lines == ["local package single data None local package single data None"]
