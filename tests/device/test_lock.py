import fcntl
import os
import signal
import sys
from itertools import count

import pytest

from headway.device.lock import DeviceLock
from headway.urgency import PriorityClass
from tests.runtime.conftest import eventually


@pytest.fixture
def locks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")  # short, since it holds sockets
    return lambda number, *rest: [DeviceLock(folder, *(rest or ["cpu"])) for _ in range(number)]


def test_a_better_request_pauses_the_holder_and_goes_before_earlier_ones(locks):
    holder, bulk, normal, urgent = locks(4)
    assert holder.take(10)
    assert bulk.ask(10) is not None
    assert holder.pause_word[0] == PriorityClass.BULK
    assert None not in (normal.ask(0), urgent.ask(-1))
    assert holder.pause_word[0] == PriorityClass.INTERACTIVE
    holder.release()
    assert None not in (bulk.ask(10), normal.ask(0))
    assert urgent.ask(-1) is None


def test_a_wait_ends_when_it_is_woken_and_leaves_the_queue(locks):
    holder, waiter, later = locks(3)
    assert holder.take(0)
    waiter.wake()
    assert not waiter.take(-1)
    holder.release()
    assert later.ask(0) is None


def test_other_devices_are_apart(locks):
    (cpu,), (first,), (second,) = (locks(1, name) for name in ("cpu", "cuda", "cuda:1"))
    assert [lock.ask(0) for lock in (cpu, first, second)] == [None] * 3
    assert locks(1, "cuda:0")[0].ask(0) is not None


def test_a_starved_waiter_gets_a_turn_between_better_ones(locks):
    urgent, bulk = locks(2, "cpu", 0.05, 0.05)

    def bulk_got_in():
        if urgent.ask(-1) is None:
            bulk.ask(10)
            urgent.release()
            return False
        return bulk.ask(10) is None

    eventually(bulk_got_in)


def is_killed_while_asking(lock, instruction):
    """Runs `ask` up to one of its instructions, and there ends the lock as a kill would."""
    instructions = count()

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(instructions) == instruction:
            raise SystemExit
        return trace if frame.f_code is DeviceLock.ask.__code__ else None

    sys.settrace(trace)
    try:
        lock.ask(0)
    except SystemExit:
        return True
    finally:
        sys.settrace(None)
        lock._socket.close()
        fcntl.flock(lock._file, fcntl.LOCK_UN)
        os.close(lock._file)
    return False


def test_an_owner_that_is_killed_anywhere_in_taking_its_turn_leaves_the_lock_free(locks):
    (survivor,) = locks(1)
    for instruction in count():
        was_killed = is_killed_while_asking(*locks(1), instruction)
        assert survivor.take(0), instruction
        survivor.release()
        if not was_killed:
            break
    assert instruction > 50


@pytest.fixture
def other_process(script, tmp_path_factory):
    """Gives a folder, and a process with a lock there that runs each line that it is sent."""
    folder = tmp_path_factory.mktemp("s")
    process = script(
        """
        from pathlib import Path
        from headway.device.lock import DeviceLock
        lock = DeviceLock(Path(sys.argv[1]), "cpu")
        for line in sys.stdin:
            print(eval(line))
        """,
        folder,
    )

    def run(line):
        print(line, file=process.stdin, flush=True)
        return process.stdout.readline().strip()

    return folder, process.pid, run


def test_a_stopped_holder_loses_its_turn_and_cannot_end_the_next(other_process):
    folder, pid, run = other_process
    assert run("lock.take(-1)") == "True"
    waiter, later = DeviceLock(folder, "cpu"), DeviceLock(folder, "cpu")
    assert [waiter.take(0) for _ in range(3)] == [False] * 3  # a long turn is no fault
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: waiter.take(0))
    os.kill(pid, signal.SIGCONT)
    assert run("lock.release()") == "None"
    assert later.ask(-1) is not None


def test_a_stopped_waiter_loses_its_place(other_process):
    folder, pid, run = other_process
    lock = DeviceLock(folder, "cpu")
    assert lock.take(0)
    assert run("lock.ask(-1) is None") == "False"
    os.kill(pid, signal.SIGSTOP)
    lock.release()
    assert eventually(lambda: lock.take(0))


def test_turns_go_on_while_a_stopped_process_has_the_file_lock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    first, second = DeviceLock(folder, "cpu"), DeviceLock(folder, "cpu")
    with min(folder.glob("turns-*")).open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert first.take(0)
        assert second.ask(0) is not None
        first.release()
        assert second.ask(0) is None
