"""The embedded runtime keeps on disk the values for which its object store has no room."""

import os
import shutil
import signal
import stat
from pathlib import Path

import numpy as np
import psutil
import pytest

import headway
from headway.runtime.rpc import object_files
from tests.runtime.conftest import eventually, is_alive, output

MB = 10**6


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "disk"


@pytest.fixture
def memory(disk):
    """The folder of a store that holds four values of a megabyte."""
    options = {"object_store_memory": 4.1 * MB, "object_spilling_directory": disk}
    with headway.init(num_cpus=2, **options) as context:
        yield Path(context.address).parent


def stored(memory):
    return [path for path in memory.iterdir() if path.is_file()]


def spilled(disk):
    return list(disk.glob("*/*"))


def test_a_pipeline_of_ten_times_the_store_finishes_and_frees_its_files(memory, disk):
    make = headway.remote(lambda number: np.full(MB, number, np.uint8))
    double = headway.remote(lambda array: 2 * array)
    made = [make.remote(number) for number in range(20)]
    doubled = [double.remote(ref) for ref in made]
    assert [array.sum() for array in headway.get(doubled)] == [2 * n * MB for n in range(20)]
    assert len(stored(memory)) + len(spilled(disk)) == 40
    assert len(stored(memory)) <= 5  # the count may miss one of two writes at the same instant
    del made, doubled
    eventually(lambda: not stored(memory) and not spilled(disk))


def test_only_what_does_not_fit_spills_and_only_its_user_can_read_it(memory, disk):
    refs = [headway.put(np.ones(MB, np.uint8)) for _ in range(5)]
    (file,) = spilled(disk)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file.parent, file)] == [0o700, 0o600]
    array = headway.get(refs[-1])
    assert (array.sum(), array.flags.writeable, array.ctypes.data % 64) == (MB, False, 0)
    assert headway.cluster_status()["usage"]["object_store_memory"] == pytest.approx(
        (4 * MB, 4.1 * MB), rel=0.001
    )
    del refs[0]
    eventually(lambda: len(stored(memory)) == 3)
    headway.cluster_resources()  # which waits until the coordinator has counted the freed bytes
    refs.append(headway.put(bytes(MB)))
    assert spilled(disk) == [file]


def test_bulk_work_leaves_room_in_memory_for_more_urgent_values(memory, disk):
    with headway.urgency("bulk"):
        refs = [headway.put(bytes(MB)) for _ in range(5)]
    refs.append(headway.put(bytes(MB)))
    assert (len(stored(memory)), len(spilled(disk))) == (4, 2)


def test_a_count_that_has_drifted_is_corrected(tmp_path, monkeypatch):
    monkeypatch.setattr(object_files, "RECOUNT_SECONDS", -60)
    object_files.create_store(tmp_path, None)
    object_files.set_capacity(tmp_path, 10)
    files = object_files.ObjectFiles(tmp_path, 1)
    Path(files.write_to_memory([bytes(10)], 10)).unlink()  # as for a dead worker's partial file
    assert files.write_to_memory([bytes(10)], 10)
    assert not files.write_to_memory([bytes(1)], 1)


HOLDING = """
    headway.init(num_cpus=1, object_store_memory=1, object_spilling_directory=sys.argv[1])
    ref = headway.remote(lambda: bytes(10**6)).remote()
    print(len(headway.get(ref)), headway.init(ignore_reinit_error=True).address)
    input()
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_spilled_files_go_with_their_program(script, disk, is_killed):
    program = script(HOLDING, disk)
    assert program.stdout.readline().startswith("1000000 ")
    assert len(spilled(disk)) == 1
    program.kill() if is_killed else program.communicate("\n")
    eventually(lambda: not any(disk.iterdir()))


def test_the_next_runtime_removes_what_was_left_when_every_process_was_killed(script, disk):
    running, killed = script(HOLDING, disk), script(HOLDING, disk)
    running.stdout.readline()
    folder = Path(killed.stdout.readline().split()[1]).parent
    processes = [psutil.Process(killed.pid), *psutil.Process(killed.pid).children(recursive=True)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes[::-1]:
            process.send_signal(number)
    eventually(lambda: not any(map(is_alive, processes)))
    assert len(spilled(disk)) == 2
    with headway.init(num_cpus=1, object_spilling_directory=disk):
        assert len(spilled(disk)) == 1
    shutil.rmtree(folder)


def test_a_small_shared_memory_spills_to_a_real_disk(script, small_shm):
    program = """
        os.environ["TMPDIR"] = "/dev/shm"
        refs = [headway.put(bytes(10**7)), headway.remote(lambda: bytes(10**7)).remote()]
        print(*map(len, headway.get(refs)))
    """
    assert output(script(program, prefix=small_shm)) == ["10000000 10000000"]


def test_a_full_disk_gives_a_named_error_and_recovers(script, small_shm):
    program = """
        headway.init(object_spilling_directory="/dev/shm/disk")
        for attempt in (headway.put, lambda value: headway.remote(lambda: bytes(10**7)).remote()):
            try:
                headway.get(attempt(bytes(10**7)))
            except headway.exceptions.OutOfDiskError as error:
                print("cannot spill to /dev/shm/disk/" in str(error))
        print(sum(len(headway.get(headway.put(bytes(5 * 10**6)))) for _ in range(20)))
    """
    assert output(script(program, prefix=small_shm)) == ["True", "True", "100000000"]


def test_a_folder_that_cannot_be_used_is_refused():
    with pytest.raises(ValueError, match=r"object_spilling_directory .* cannot be used"):
        headway.init(object_spilling_directory=f"{os.devnull}/spill")
    assert not headway.is_initialized()
