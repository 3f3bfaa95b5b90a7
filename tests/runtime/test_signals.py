"""The embedded runtime's own processes, when they are killed, stopped or terminated."""

import multiprocessing
import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

import headway
from headway.runtime.embedded.worker_pool import RECENT_SECONDS
from headway.runtime.session import current_backend
from tests.runtime.conftest import embedded_only, eventually, is_alive
from tests.server.process import PATIENCE, serving_all


@headway.remote
class Actor:
    def pid(self, padding=None):
        return os.getpid()


def launcher_of_a_new_task():
    return psutil.Process(headway.get(headway.remote(os.getppid).options(max_retries=0).remote()))


def stop(process):
    eventually(lambda: process.suspend() or process.status() == psutil.STATUS_STOPPED)


def terminate_all(pid, launcher_first):
    """As systemd does."""
    program = psutil.Process(pid)
    family = program.children(recursive=True)
    for process in [program, *(family if launcher_first else reversed(family))]:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    return family


@embedded_only
def test_a_killed_launcher_comes_back_and_spares_the_workers(runtime, caplog):
    old = Actor.remote()
    pid = headway.get(old.pid.remote())
    launcher = psutil.Process(pid).parent()
    stop(launcher)
    launcher.kill()  # and at once, so that some launches go to the dead one
    actors = [Actor.remote() for _ in range(4)]
    pids = headway.get([actor.pid.remote() for actor in actors])
    assert psutil.Process(pids[-1]).parent().ppid() == os.getpid()
    assert headway.get(old.pid.remote()) == pid
    assert "launcher ended with status -9" in caplog.text


@pytest.mark.parametrize(
    ("fault", "end"), [("kill", "exit"), ("kill", "kill"), ("stop", "exit"), ("stop", "kill")]
)
def test_nothing_outlives_the_program_whatever_befell_its_launcher(script, fault, end):
    program = script("""
        import subprocess

        @headway.remote
        class Parent:
            def start(self):
                self.child = subprocess.Popen(["sleep", "1000"])
            def hold_the_gil(self):
                return 10**10**10

        # The kernel continues a stopped orphan only if its new parent is in another session.
        os.setpgid(0, os.getpgid(os.getppid()))
        os.setsid()
        address = headway.init().address
        parent = Parent.remote()
        headway.get(parent.start.remote())
        parent.hold_the_gil.remote()
        print(address)
        input()
    """)
    folder, process = Path(program.stdout.readline().strip()).parent, psutil.Process(program.pid)
    (launcher,), family = process.children(), process.children(recursive=True)
    if fault == "stop":
        stop(launcher)
    else:
        launcher.kill()
        family += eventually(lambda: [each for each in process.children() if each != launcher])
    if end == "kill":
        program.kill()
    program.communicate("\n")
    eventually(lambda: not folder.exists() and not any(map(is_alive, family)))


@embedded_only
def test_the_children_of_a_worker_that_lost_its_launcher_end_with_it(runtime):
    task = headway.remote(lambda: subprocess.Popen(["sleep", "1000"]).pid)
    child = psutil.Process(headway.get(task.remote()))
    worker = child.parent()
    (launcher := worker.parent()).kill()
    eventually(lambda: not launcher.is_running())
    worker.kill()
    eventually(lambda: not is_alive(child))


@embedded_only
@pytest.mark.parametrize("fault", ["kill", "stop"])
def test_work_starts_though_the_launcher_and_the_idle_workers_were(runtime, fault):
    launcher = launcher_of_a_new_task()
    eventually(lambda: all(worker.num_threads() > 1 for worker in launcher.children()))
    time.sleep(2 * RECENT_SECONDS)  # which makes them idle
    with current_backend().loop:  # the coordinator hears of the task first
        for process in [*launcher.children(), launcher]:
            stop(process)
            if fault == "kill":
                process.kill()
        task = headway.remote(os.getpid).options(max_retries=0).remote()
    actors = [Actor.remote() for _ in range(3)]
    assert len(set(headway.get([actor.pid.remote() for actor in actors]))) == 3
    assert headway.get(task)


@embedded_only
def test_a_stopped_actor_blocks_nobody_and_can_be_killed(runtime):
    frozen, other = Actor.remote(), Actor.remote()
    stop(process := psutil.Process(headway.get(frozen.pid.remote())))
    calls = [frozen.pid.remote(bytes(50_000)) for _ in range(100)]  # more than a socket holds
    assert headway.get(other.pid.remote()) != process.pid
    headway.kill(frozen)
    with pytest.raises(headway.exceptions.ActorDiedError):
        headway.get(calls[0])
    eventually(lambda: not is_alive(process))


@embedded_only
def test_sigterm_to_one_worker_ends_it(runtime):
    actor = Actor.remote()
    (process := psutil.Process(headway.get(actor.pid.remote()))).terminate()
    eventually(lambda: not is_alive(process))
    with pytest.raises(headway.exceptions.ActorDiedError):
        headway.get(actor.pid.remote())


@embedded_only
def test_sigterm_ends_a_tasks_subprocesses(runtime):
    def terminate_children():
        executed = subprocess.Popen(["sleep", "1000"])
        executed.terminate()
        forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000])
        forked.start()
        forked.terminate()
        forked.join()
        return executed.wait(), forked.exitcode

    launcher_of_a_new_task().terminate()  # so that workers outlast one
    assert headway.get(headway.remote(terminate_children).remote()) == (-signal.SIGTERM,) * 2


@embedded_only
def test_an_interrupt_for_a_task_that_has_ended_spares_the_next(runtime):
    def next_task():
        current_backend().handlers["interrupt_task"](1, True)
        return "spared"

    assert headway.get(headway.remote(next_task).remote()) == "spared"


APP = """
import asyncio, os, sys
import headway
from headway import serve
from starlette.requests import Request
from starlette.responses import StreamingResponse

@headway.remote
class Helper:
    def word(self):
        return "last\\n"

@serve.deployment
class Teller:
    def __init__(self):
        self.helper = Helper.remote()

    async def __call__(self, request: Request):
        async def lines():
            await self.helper.word.remote()
            yield "first\\n"
            while not os.path.exists(request.query_params["gate"]):
                await asyncio.sleep(0.005)
            yield await self.helper.word.remote()

        return StreamingResponse(lines())

app = Teller.bind()
"""


def assert_drains(process, url, gate, launcher_first):
    with httpx.stream("GET", url, params={"gate": str(gate.path)}, timeout=PATIENCE) as response:
        lines = response.iter_lines()
        assert next(lines) == "first"
        family = terminate_all(process.pid, launcher_first)
        eventually(lambda: not is_listening(response.url.port))
        gate.open()
        assert list(lines) == ["last"]
    assert process.wait() == 0
    assert not any(map(is_alive, family))


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_headway_serve_drains_when_every_process_gets_sigterm(tmp_path, gate):
    (tmp_path / "teller.py").write_text(APP)
    with serving_all("teller:app", cwd=tmp_path) as server:
        assert_drains(server.process, server.url, gate, launcher_first=True)


def test_a_blocking_run_drains_when_every_process_gets_sigterm(script, gate):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = script(APP + f"serve.run(app, blocking=True, port={port})")
    status = Path(f"/proc/{program.pid}/status")

    def catches_sigterm():
        caught = int(status.read_text().partition("SigCgt:")[2].split()[0], 16)
        return caught >> (signal.SIGTERM - 1) & 1 or program.poll() is not None

    eventually(catches_sigterm)
    assert_drains(program, f"http://127.0.0.1:{port}", gate, launcher_first=False)
