"""The embedded runtime under whole programs: their output, their edits, and their ends."""

import importlib
import os
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import headway
from tests.runtime.conftest import embedded_only, eventually, free_resources, is_alive, output


def test_a_script_needs_no_init_or_guard_and_shows_its_workers_output(script):
    program = """
        import logging
        logging.basicConfig(level=logging.INFO)

        @headway.remote
        def greet(name):
            print("hello", name)
            logging.getLogger("mine").info("logged")
            print("no newline", end="")

        headway.get(greet.remote("日本"))
    """
    assert output(script(program)) == ["hello 日本", "INFO:mine:logged", "no newline"]


@embedded_only
def test_output_reaches_a_replaced_stdout_as_in_a_notebook(runtime, capsys):
    headway.get(headway.remote(print).remote("from a worker"))
    assert capsys.readouterr().out == "from a worker\n"


def test_a_redefined_function_and_a_reloaded_module_run_in_their_new_form(
    runtime, tmp_path, monkeypatch
):
    for version in range(3):
        assert headway.get(headway.remote(lambda version=version: version).remote()) == version

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited.py").write_text("def answer(): return 1")
    module = importlib.import_module("edited")
    task = headway.remote(lambda: module.answer())
    assert headway.get(task.remote()) == 1
    (tmp_path / "edited.py").write_text("def answer(): return 2222")
    importlib.reload(module)
    assert headway.get(task.remote()) == 2222
    del sys.modules["edited"]


def test_tasks_run_though_the_working_directory_has_been_deleted(runtime, tmp_path, monkeypatch):
    (folder := tmp_path / "gone").mkdir()
    monkeypatch.chdir(folder)
    folder.rmdir()
    assert headway.get(headway.remote(lambda: 1).remote()) == 1


def test_ctrl_c_interrupts_the_program_and_spares_its_workers(script):
    program = script("""
        @headway.remote
        class Counter:
            count = 0
            def add(self):
                self.count += 1
                return self.count

        counter, echo = Counter.remote(), headway.remote(lambda n: n)
        for round in range(1, 21):
            assert headway.get(counter.add.remote()) == round
            try:
                print("busy")
                while True:
                    assert headway.get([echo.remote(n) for n in range(20)]) == list(range(20))
            except KeyboardInterrupt:
                pass
        print("done")
    """)
    for round in range(20):
        assert program.stdout.readline() == "busy\n"
        subprocess.run(["sleep", str(round / 1000)], check=True)  # to land at different points
        os.killpg(program.pid, signal.SIGINT)
    assert output(program) == ["done"]


@pytest.mark.parametrize("end", ["exit", "kill"])
def test_nothing_outlives_the_program(script, end):
    program = script("""
        import numpy, subprocess

        @headway.remote
        class Parent:
            def start(self):
                self.child = subprocess.Popen(["sleep", "1000"])

        address = headway.init().address
        parent, kept = Parent.remote(), headway.put(numpy.ones(10**6))
        headway.get(parent.start.remote())
        stuck = headway.remote(lambda: 10**10**10).remote()
        print(address)
        input()
    """)
    folder = Path(program.stdout.readline().strip()).parent
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    family = psutil.Process(program.pid).children(recursive=True)
    assert "sleep" in [process.name() for process in family]
    if end == "kill":
        program.kill()
    program.communicate("\n")
    eventually(lambda: not folder.exists() and not any(map(is_alive, family)))


@embedded_only
def test_another_program_joins_and_gets_workers_that_see_its_code(runtime, script, tmp_path):
    (tmp_path / "theirs.py").write_text("def shout(text): print(text.upper())")
    program = """
        import theirs
        headway.init(address=sys.argv[1], namespace="shared")
        headway.get(headway.remote(theirs.shout).remote("joined"))

        @headway.remote(num_cpus=1)
        class Service:
            def ping(self): return "pong"

        kept = Service.options(name="kept", lifetime="detached").remote()
        mortal = Service.remote()
        headway.get([kept.ping.remote(), mortal.ping.remote()])
        headway.remote(time.sleep).options(num_cpus=0, resources={"disk": 1}).remote(1000)
    """
    assert output(script(program, runtime.address)) == ["JOINED"]
    assert headway.get(headway.get_actor("kept", "shared").ping.remote()) == "pong"
    eventually(lambda: free_resources() == {"CPU": 1, "GPU": 2, "disk": 1})


@embedded_only
def test_a_joined_program_hears_when_the_runtime_ends(runtime, script):
    program = """
        headway.init(address=sys.argv[1])
        ref = headway.remote(time.sleep).remote(1000)
        print("waiting")
        try:
            headway.get(ref)
        except headway.exceptions.RaySystemError:
            print("told")
    """
    joined = script(program, runtime.address)
    assert joined.stdout.readline() == "waiting\n"
    headway.shutdown()
    assert output(joined) == ["told"]
    with pytest.raises(headway.exceptions.RaySystemError, match="no runtime answers"):
        headway.init(address=runtime.address)


def test_the_wait_before_a_starved_priority_gets_a_turn_can_be_set(gate):
    with headway.init(num_cpus=1, starvation_seconds=0):
        clock = headway.remote(time.monotonic)
        headway.remote(gate.wait).remote()
        gate.waiters()
        better, worse = [clock.options(priority=-2).remote() for _ in range(5)], clock.remote()
        gate.open()
        assert headway.get(worse) < headway.get(better[-1])


def test_a_machine_cannot_have_a_fraction_of_a_gpu():
    with pytest.raises(headway.exceptions.InvalidRequest, match="num_gpus must be a whole number"):
        headway.init(num_gpus=0.5)
    assert not headway.is_initialized()


def test_finished_work_leaves_nothing_behind(script):
    program = """
        import gc

        @headway.remote
        class Echo:
            def echo(self, value): return value

        task, actor = headway.remote(lambda value: value), Echo.remote()
        for _ in range(3):
            with headway.urgency("bulk", timeout=999):
                headway.get([task.remote(actor.echo.remote([task.remote(n)])) for n in range(500)])
            headway.cluster_resources()
            gc.collect()
            print(len(gc.get_objects()))
    """
    _, second, third = map(int, output(script(program)))
    assert third - second < 400  # under one for each round trip
