from types import SimpleNamespace

import pytest

from headway.device import timeline
from headway.device.lock import DeviceLock
from headway.device.timeline import CAPACITY, TimelineWriter, read_timelines, tag_of


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("s")  # short, since it holds sockets


@pytest.fixture
def writer(folder, monkeypatch):
    """The readers' clock stands at 100 s."""
    monkeypatch.setattr(timeline, "time", SimpleNamespace(monotonic=lambda: 100.0))

    def make(deployment):
        return TimelineWriter(folder, "device", "cpu", timeline.tag_of("app", deployment))

    return make


def run(writer, priority, start, end):
    writer.begin(priority, start)
    writer.end(end)


def test_only_close_turns_of_one_deployment_and_class_are_joined(folder, writer):
    a, twin, b = writer("a"), writer("a"), writer("b")
    run(a, 10, 1, 2)
    run(twin, 7, 2.001, 3)
    run(a, -10, 3, 4)
    run(b, -10, 4, 5)
    run(b, -10, 6, 7)
    (read,) = read_timelines(folder, 100)
    a, b = tag_of("app", "a"), tag_of("app", "b")
    assert read.turns == [(a, 1, 1, 3), (a, -1, 3, 4), (b, -1, 4, 5), (b, -1, 6, 7)]
    assert read.known_from is None
    assert read_timelines(folder, 95.5)[0].turns == read.turns[2:]


def test_a_ring_names_the_deployments_that_opened_it_and_is_mended_if_cut_short(folder, writer):
    (folder / "timeline-device").write_bytes(b"cp")
    for name in "aba":
        writer(name)
    (read,) = read_timelines(folder, 100)
    assert (read.device, read.tags) == ("cpu", [tag_of("app", "a"), tag_of("app", "b")])


def test_a_full_ring_drops_the_oldest_turns_and_says_so(folder, writer):
    a = writer("a")
    starts = [n / 256 for n in range(CAPACITY + 10)]
    for n, start in enumerate(starts):
        run(a, n % 2, start, start + 0.001)
    (read,) = read_timelines(folder, 100)
    assert [turn.start for turn in read.turns] == starts[11:]
    assert read.known_from == starts[11]


def test_a_turn_goes_on_while_its_holder_lives(folder, writer, monkeypatch):
    writer("a").begin(0, 1)
    assert read_timelines(folder, 1)[0].turns == [(tag_of("app", "a"), 0, 1, 100)]
    monkeypatch.setattr("psutil.pid_exists", lambda pid: False)
    assert read_timelines(folder, 1)[0].turns == []


def test_locks_record_their_turns_by_device(folder, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1, 2, 8})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    bulk, urgent, _ = (DeviceLock(folder, name) for name in ("cpu", "cpu", "cuda:1"))
    assert bulk.take(10)
    assert urgent.ask(-10) is not None
    bulk.release()
    assert urgent.take(-10)
    urgent.release()
    cpu, gpu = read_timelines(folder, 600)
    assert (cpu.device, gpu.device, gpu.turns) == ("cpu:0-2,8", "cuda:1", [])
    first, second = cpu.turns
    assert (first.priority_class, second.priority_class) == (1, -1)
    assert first.start < first.end < second.start < second.end < cpu.now
