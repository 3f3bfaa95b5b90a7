"""The embedded runtime with no file descriptor to spare, or no shared memory."""

import asyncio
import os
import resource
from contextlib import contextmanager

import psutil
import pytest

import headway
from headway.exceptions import RaySystemError
from tests.runtime.conftest import embedded_only, eventually, output


@contextmanager
def no_descriptors(pid=0):
    """A limit below every free descriptor, so that closing one does not help."""
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


@headway.remote
class Actor:
    def pid(self):
        return os.getpid()


def pid_from_a_task(actor):
    return headway.remote(lambda: headway.get(actor.pid.remote())).remote()


@embedded_only
def test_what_needs_a_descriptor_fails_by_name_and_works_again_later(runtime):
    known, unknown, large = Actor.remote(), Actor.remote(), headway.put(bytes(10**6))
    pid, unknown_pid = headway.get([known.pid.remote(), pid_from_a_task(unknown)])
    in_new_worker = headway.remote(os.getpid).options(priority="bulk", max_retries=0)
    with no_descriptors():
        call, task = unknown.pid.remote(), in_new_worker.remote()
        for attempt in (call, task, large):
            with pytest.raises(RaySystemError, match="run out of file descriptors"):
                headway.get(attempt)
        with pytest.raises(RaySystemError, match="run out of file descriptors"):
            headway.put(bytes(10**6))
        assert headway.get(known.pid.remote()) == pid
    assert headway.get(unknown.pid.remote()) == unknown_pid
    assert headway.get(in_new_worker.remote())
    assert headway.get(large) == bytes(10**6)


@embedded_only
def test_an_actor_restarts_though_it_died_while_the_coordinator_had_no_descriptor(runtime):
    actor = Actor.options(max_restarts=-1, max_task_retries=-1).remote()
    process = psutil.Process(headway.get(actor.pid.remote()))
    spare = Actor.remote()  # which takes the last idle worker
    headway.get(spare.pid.remote())
    with no_descriptors():
        headway.kill(actor, no_restart=False)
        assert not headway.wait([call := actor.pid.remote()], timeout=0.2)[0]
    assert headway.get(call) != process.pid


@embedded_only
def test_an_actor_without_a_descriptor_answers_a_new_caller_once_it_has_one(runtime, capsys):
    actor, printed = Actor.remote(), []
    with no_descriptors(pid := headway.get(actor.pid.remote())):
        call = pid_from_a_task(actor)
        eventually(lambda: printed.append(capsys.readouterr().err) or "wait" in "".join(printed))
        assert headway.get(actor.pid.remote()) == pid
    assert headway.get(call) == pid


@embedded_only
def test_a_coordinator_without_a_descriptor_lets_a_driver_join_later(runtime, script, caplog):
    joining = script("input(); headway.init(sys.argv[1]); print('joined')", runtime.address)
    with no_descriptors():
        print(file=joining.stdin, flush=True)
        eventually(lambda: "have to wait" in caplog.text)
    assert output(joining) == ["joined"]
    assert headway.get(Actor.remote().pid.remote())


@embedded_only
def test_an_event_loop_can_await_without_a_descriptor(runtime, gate):
    async def wait_for(ref):
        with no_descriptors():
            asyncio.get_running_loop().call_soon(os.mkdir, gate.path)
            return await ref

    ref = headway.remote(lambda: gate.wait() or "opened").remote()
    gate.waiters()
    assert asyncio.run(wait_for(ref)) == "opened"


def test_deployments_start_and_answer_while_shared_memory_is_full(script, small_shm):
    program = """
        from headway import serve

        @serve.deployment
        class Echo:
            def __call__(self, value):
                return value

            def stream(self, value):
                yield value

        headway.init()
        with open("/dev/shm/filler", "wb", buffering=0) as filler:
            filler.write(bytes(10**7))  # as much as fits
        handle, large = serve.run(Echo.bind()), os.urandom(10**6)
        print(handle.remote(large).result() == large)
        print(list(handle.options(stream=True).stream.remote(large)) == [large])
        print(headway.get(headway.put(large)) == large)
        print(handle.remote(large * 20).result() == large * 20)
        os.unlink("/dev/shm/filler")
        print(headway.get(headway.put(large)) == large)
    """
    assert output(script(program, prefix=small_shm)) == ["True"] * 5
