import asyncio
import os
import sys
import threading

import pytest

from tests.runtime.conftest import eventually


def test_a_handle_calls_the_classs_methods_and_rays_own(ray, load):
    @ray.remote
    class Job:
        def __init__(self):
            self.done = self.steps = False

        def done(self):
            return "the method"

        def steps(self):
            yield "step"

    job = Job.remote()
    assert isinstance(job, load("actor").ActorHandle)
    assert ray.actor.ActorHandle[Job] is not None
    assert ray.get(job.__ray_ready__.remote()) is True
    assert ray.get(job.done.remote()) == "the method"
    assert ray.get(list(ray.get(job.steps.options(num_returns="dynamic").remote()))) == ["step"]
    read = job.__ray_call__.remote(lambda self, a, b: (self.done, a, b), ray.put(1), b=2)
    assert ray.get(read) == (False, 1, 2)


def test_an_async_actor_awaits_its_constructor_and_passes_a_call_that_is_not_ready(ray):
    @ray.remote
    class Box:
        async def __init__(self, first):
            await asyncio.sleep(0)
            self.values, self.filled = [first], asyncio.Event()

        async def add(self, value):
            self.values.append(value)
            self.filled.set()
            return self.values

        async def count(self):
            await self.filled.wait()
            return len(self.values)

    box = Box.remote("first")
    blocked = box.add.remote(box.count.remote())  # which needs the call after it
    box.add.remote("second")
    assert ray.get(blocked) == ["first", "second", 2]
    with pytest.raises(ValueError, match="allow_out_of_order_execution"):
        Box.options(allow_out_of_order_execution=False).remote("first")


def test_a_call_that_waits_for_its_argument_holds_back_none_and_fails_with_its_actor(ray, gate):
    @ray.remote
    class Echo:
        async def echo(self, value, *others):
            return value

    echo, late = Echo.remote(), ray.remote(lambda: gate.wait()).remote()
    waiting = echo.echo.remote(late)
    failing = ray.remote(num_cpus=0)(lambda: 1 / 0).remote()
    echo.echo.remote(late, failing)
    ray.wait([failing])
    assert ray.get(echo.echo.remote(1)) == 1
    ray.kill(echo)
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(waiting)
    gate.open()
    ray.get(late)


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({}, ["slow", "ready"]),
        ({"max_concurrency": 2}, ["ready", "slow"]),
        ({"allow_out_of_order_execution": True}, ["ready", "slow"]),
    ],
)
def test_only_an_actor_with_one_thread_waits_for_an_earlier_calls_argument(
    ray, gate, options, order
):
    @ray.remote
    class Log(list):
        def add(self, entry):
            self.append(entry)
            return list(self)

    log = Log.options(**options).remote()
    slow = log.add.remote(ray.remote(lambda: gate.wait() or "slow").remote())
    ready = log.add.remote("ready")
    if options:
        ray.get(ready)
    gate.open()
    assert max(ray.get([slow, ready]), key=len) == order


def test_a_handle_from_get_actor_or_current_actor_does_not_keep_the_actor_alive(ray):
    @ray.remote
    class Counter:
        count = 0

        def add(self):
            self.itself = ray.get_runtime_context().current_actor
            self.count += 1
            return self.count

    def is_free():
        try:
            ray.get_actor("counter")
        except ValueError:
            return True
        return False

    created = Counter.options(name="counter").remote()
    created.add.remote()
    found = ray.get_actor("counter")
    assert found == created
    assert ray.get(found.add.remote()) == 2
    assert ray.get(ray.remote(lambda actor: ray.get(actor.add.remote())).remote(found)) == 3
    del created
    eventually(is_free)
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(found.add.remote())


@pytest.mark.parametrize("how", ["exit_actor", "sys.exit", "async", "terminate"])
def test_an_actor_that_ends_itself_is_not_restarted(ray, how, tmp_path):
    class Worker:
        def __init__(self):
            (tmp_path / f"started-{os.getpid()}").touch()

        def echo(self, value):
            return value

        def leave(self):
            sys.exit(0) if how == "sys.exit" else ray.actor.exit_actor()

        def __ray_shutdown__(self):
            (tmp_path / "shut-down").touch()

    class AsyncWorker(Worker):
        async def leave(self):
            ray.actor.exit_actor()

    options = {"max_restarts": 1, "max_task_retries": 1, "resources": {"disk": 1}}
    worker = ray.remote(**options)(AsyncWorker if how == "async" else Worker).remote()
    before = worker.echo.remote(1)
    if how == "async":
        ray.get(before)
    leaving = worker.__ray_terminate__.remote() if how == "terminate" else worker.leave.remote()
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(leaving)
    assert ray.get(before) == 1
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(worker.echo.remote(2))
    assert ray.get(ray.remote(resources={"disk": 1})(lambda: "freed").remote()) == "freed"
    assert sorted(path.name[:7] for path in tmp_path.iterdir()) == ["shut-do", "started"]


@pytest.mark.parametrize("is_async", [False, True])
def test_an_actor_that_ends_itself_finishes_its_other_running_calls(ray, gate, is_async):
    class Worker:
        def work(self):
            gate.wait()
            return "finished"

        def leave(self):
            ray.actor.exit_actor()

    class AsyncWorker(Worker):
        async def work(self):
            return await asyncio.to_thread(Worker.work, self)

    worker = ray.remote(max_concurrency=2)(AsyncWorker if is_async else Worker).remote()
    working = worker.work.remote()
    gate.waiters()
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(worker.leave.remote())
    gate.open()
    assert ray.get(working) == "finished"
    eventually(lambda: is_dead(ray, worker))


def is_dead(ray, actor):
    try:
        ray.get(actor.__ray_ready__.remote())
    except ray.exceptions.RayActorError as error:
        return isinstance(error, ray.exceptions.ActorDiedError)
    return False


def test_exit_actor_is_refused_outside_an_actor(ray):
    with pytest.raises(TypeError):
        ray.actor.exit_actor()


@pytest.mark.parametrize("is_async", [False, True])
def test_a_blocked_concurrency_group_stalls_no_other(ray, gate, is_async):
    class Service:
        @ray.method(concurrency_group="io")
        def block(self):
            gate.wait()
            return threading.get_ident()

        def thread(self):
            return threading.get_ident()

    class AsyncService(Service):
        async def anything(self): ...

    groups = {"io": 1, "compute": 1}
    service = ray.remote(concurrency_groups=groups)(AsyncService if is_async else Service).remote()
    blocked = service.block.remote()
    gate.waiters()
    behind = service.thread.options(concurrency_group="io").remote()
    others = [service.thread.remote(), service.thread.options(concurrency_group="compute").remote()]
    default, compute = ray.get(others)
    assert ray.wait([behind], timeout=0)[0] == []
    gate.open()
    assert ray.get(behind) == ray.get(blocked)
    assert len({default, compute, ray.get(blocked)}) == 3


def test_a_method_that_raises_is_sent_again_with_retry_exceptions(ray):
    @ray.remote(max_task_retries=2)
    class Flaky:
        calls = 0

        @ray.method(retry_exceptions=[ConnectionError])
        def fail(self, kind, times):
            self.calls += 1
            if self.calls <= times:
                raise kind
            return "done"

        def reset(self):
            calls, self.calls = self.calls, 0
            return calls

    flaky = Flaky.remote()
    assert ray.get(flaky.fail.remote(ConnectionError, 2)) == "done"
    assert ray.get(flaky.reset.remote()) == 3
    for method, kind, calls in [
        (flaky.fail, ConnectionError, 3),
        (flaky.fail, KeyError, 1),
        (flaky.fail.options(retry_exceptions=True, max_task_retries=1), KeyError, 2),
        (flaky.fail.options(retry_exceptions=False), ConnectionError, 1),
    ]:
        with pytest.raises(kind):
            ray.get(method.remote(kind, 9))
        assert ray.get(flaky.reset.remote()) == calls


def test_the_first_call_after_an_idle_actors_restart_needs_no_retry(ray, tmp_path):
    @ray.remote(max_restarts=1)
    class Worker:
        def __init__(self):
            (tmp_path / str(os.getpid())).touch()

        def pid(self):
            return os.getpid()

    worker = Worker.remote()
    first = ray.get(worker.pid.remote())
    ray.kill(worker, no_restart=False)
    eventually(lambda: len(list(tmp_path.iterdir())) == 2)
    elsewhere = ray.remote(retry_exceptions=True)(lambda actor: ray.get(actor.pid.remote()))
    second = ray.get(elsewhere.remote(worker))
    assert ray.get(worker.pid.remote()) == second != first
