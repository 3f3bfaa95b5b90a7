import asyncio
import errno
import os
import random
import signal
import sys
import threading
import time
from collections import Counter

import pytest

import headway
from headway import exceptions
from tests.runtime.conftest import Gate, embedded_only, eventually, free_resources

pytestmark = pytest.mark.usefixtures("runtime")


@headway.remote
def echo(value):
    return value


@headway.remote
def total(*values, extra=0):
    return sum(values) + extra


@headway.remote
def held(gate, value=None):
    gate.wait()
    return value


@headway.remote
def throw(make):
    raise make()


def pids():
    return set(headway.get([headway.remote(os.getpid).remote() for _ in range(4)]))


@pytest.mark.parametrize("burst", [1000, 100, 10, 1])
def test_a_thousand_tasks_in_bursts(burst):
    workers = pids()
    for start in range(0, 1000, burst):
        numbers = list(range(start, start + burst))
        assert headway.get([echo.remote(n) for n in numbers]) == numbers
    for pid in workers:
        os.kill(pid, 0)


def test_a_chain_of_a_thousand():
    refs = [headway.put(0)]
    for _ in range(1000):
        refs.append(total.remote(refs[-1], extra=1))
    assert headway.get(refs) == list(range(1001))


def test_each_task_takes_all_earlier_refs():
    refs = []
    for _ in range(100):
        refs.append(total.remote(*refs, extra=1))
    assert headway.get(refs) == [2**n for n in range(100)]


def test_waiting_on_one_ref_and_on_every_suffix():
    refs = [echo.remote(n) for n in range(100)]
    assert headway.wait(refs[:1]) == (refs[:1], [])
    for start in range(100):
        assert headway.wait(refs[start:], num_returns=100 - start) == (refs[start:], [])
    assert headway.wait(refs, num_returns=3) == (refs[:3], refs[3:])


def test_waiting_for_tasks_of_random_length():
    nap, rng = headway.remote(lambda n, seconds: time.sleep(seconds) or n), random.Random(0)
    pending, found = [nap.remote(n, rng.uniform(0, 0.01)) for n in range(60)], []
    while pending:
        ready, pending = headway.wait(pending)
        found += headway.get(ready)
    assert sorted(found) == list(range(60))


def test_a_timeout_leaves_the_work_running(gate):
    ref = held.remote(gate, 7)
    assert headway.wait([ref], timeout=0) == ([], [ref])
    with pytest.raises(exceptions.GetTimeoutError):
        headway.get(ref, timeout=0.01)
    gate.open()
    assert headway.get(ref) == 7


def test_a_ref_inside_a_value_stays_a_ref_even_before_its_task_has_run(gate):
    inner = echo.remote(held.remote(gate, 5))
    (same,) = headway.get(echo.remote([inner]))
    read = headway.remote(lambda box: headway.get(box["ref"]) + 1).remote({"ref": inner})
    del inner
    gate.open()
    assert headway.get([same, read]) == [5, 6]


def test_tasks_that_wait_for_tasks_do_not_deadlock():
    @headway.remote
    def fibonacci(n):
        return n if n < 2 else sum(headway.get([fibonacci.remote(n - 1), fibonacci.remote(n - 2)]))

    assert headway.get(fibonacci.remote(7)) == 13


@pytest.mark.parametrize("how", ["await", "future"])
@embedded_only
def test_a_task_that_awaits_gives_up_its_cpus(how):
    async def child():
        return await echo.remote(1)

    @headway.remote(num_cpus=2)
    def parent():
        return asyncio.run(child()) if how == "await" else echo.remote(1).future().result()

    assert headway.get([parent.remote(), parent.remote()]) == [1, 1]


@embedded_only
def test_children_go_before_parents_that_have_not_started():
    parent = headway.remote(lambda n: headway.get(echo.remote(n)) == n and os.getpid())
    assert len(set(headway.get([parent.remote(n) for n in range(200)]))) < 50


@embedded_only
def test_urgent_tasks_that_overtake_a_burst_lose_nothing():
    urgent = echo.options(priority=-1)
    for _ in range(30):
        refs = [echo.remote(n) for n in range(300)]
        refs += [time.sleep(0.0003) or urgent.remote(n) for n in range(300, 320)]
        assert headway.get(refs) == list(range(320))


def test_a_task_that_polls_keeps_its_cpu():
    @headway.remote(num_cpus=2)
    def poll():
        child = echo.remote(1)
        polled = [headway.wait([child], timeout=0)[0] for _ in range(200)]
        eventually(lambda: "CPU" not in headway.available_resources())  # Ray's figure lags
        return any(polled), headway.get(child)

    assert headway.get(poll.remote()) == (False, 1)


def test_several_returns():
    assert headway.get(echo.options(num_returns=2).remote((1, 2))) == [1, 2]
    boxes = headway.remote(lambda: ([headway.put(n)] for n in range(2))).options(num_returns=2)
    assert [headway.get(box) for box in headway.get(boxes.remote())] == [[0], [1]]
    with pytest.raises(ValueError, match="num_returns is 3"):
        headway.get(echo.options(num_returns=3).remote((1, 2))[2])


def test_a_generator_streams_and_ends_with_its_error(gate):
    @headway.remote
    def count():
        yield 1
        gate.wait()
        yield [headway.put(2)]
        raise KeyError("three")

    stream = count.remote()
    assert headway.get(next(stream)) == 1
    gate.open()
    second, last = stream
    assert headway.get(headway.get(second)) == [2]
    with pytest.raises(KeyError):
        headway.get(last)


def test_refs_and_generators_can_be_awaited():
    def squares():
        yield from (0, 1, 4)

    async def main():
        streamed = [await ref async for ref in headway.remote(squares).remote()]
        return streamed, await asyncio.gather(echo.remote(1), echo.remote(2))

    assert asyncio.run(main()) == ([0, 1, 4], [1, 2])
    assert echo.remote(3).future().result() == 3


def test_many_threads_submit_and_wait_at_once():
    found = {}

    def work(base):
        found[base] = [headway.get(echo.remote(base + n)) for n in range(100)]

    threads = [threading.Thread(target=work, args=(base,)) for base in range(0, 800, 100)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {base: list(range(base, base + 100)) for base in range(0, 800, 100)}


def test_resources_are_held_and_hold_up_only_those_who_need_them(gate):
    first, second = (held.options(resources={"disk": 1}).remote(gate) for _ in range(2))
    gate.waiters()
    eventually(lambda: free_resources() == {"CPU": 1, "GPU": 2})
    assert headway.get(echo.remote(1)) == 1
    gate.open()
    headway.get([first, second])
    eventually(lambda: free_resources() == {"CPU": 2, "GPU": 2, "disk": 1})


def test_gpus_are_named_and_fractions_share_one(gate):
    @headway.remote(num_cpus=0)
    def visible():
        gate.wait()
        return os.environ["CUDA_VISIBLE_DEVICES"]

    refs = [visible.options(num_gpus=amount).remote() for amount in (0.5, 1, 0.5)]
    gate.waiters(3)
    gate.open()
    half, whole, other_half = headway.get(refs)
    assert half == other_half != whole
    assert len(headway.get(visible.options(num_gpus=2).remote()).split(",")) == 2


def attempts(path, fail, until=99):
    """Fails in the given way until its `until`-th try, and returns the number of tries."""
    with path.open("a") as file:
        file.write("x")
    if len(path.read_text()) < until:
        fail()
    return len(path.read_text())


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("fail", [crash, sys.exit])
def test_a_task_whose_process_dies_is_retried(tmp_path, fail):
    task = headway.remote(attempts).options(max_retries=2)
    assert headway.get(task.remote(tmp_path / "a", fail, until=3)) == 3
    with pytest.raises(exceptions.WorkerCrashedError):
        headway.get(task.remote(tmp_path / "b", fail))
    assert (tmp_path / "b").read_text() == "xxx"


@pytest.mark.parametrize(
    ("option", "tries"), [(False, 1), (True, 4), ([KeyError], 1), ([ArithmeticError], 4)]
)
def test_an_exception_is_retried_only_if_asked(tmp_path, option, tries):
    task = headway.remote(attempts).options(retry_exceptions=option)
    with pytest.raises(ZeroDivisionError):
        headway.get(task.remote(tmp_path / "a", lambda: 1 / 0))
    assert len((tmp_path / "a").read_text()) == tries


def test_max_calls_retires_a_worker():
    pid = headway.remote(os.getpid).options(max_calls=2)
    found = [headway.get(pid.remote()) for _ in range(6)]
    assert [found.count(each) for each in found] == [2] * 6


def test_a_time_limit_ends_a_stuck_task(gate):
    with pytest.raises(exceptions.TimeLimitExceeded, match=r"time_limit of 0\.1 s"):
        headway.get(held.options(time_limit=0.1).remote(gate))


@pytest.mark.parametrize("force", [False, True])
def test_cancelling_running_queued_and_dependent_tasks(gate, force):
    running = held.options(num_cpus=2).remote(gate)
    queued = echo.remote(1)
    dependent = echo.remote(echo.remote(queued))
    gate.waiters()
    headway.cancel(queued)
    headway.cancel(running, force=force)
    for ref in (running, queued, dependent):
        with pytest.raises(exceptions.TaskCancelledError):
            headway.get(ref)
    assert headway.get(echo.options(num_cpus=2).remote(2)) == 2


def test_cancelling_reaches_child_tasks(gate):
    parent = headway.remote(lambda: headway.get([held.remote(gate) for _ in range(5)])).remote()
    gate.waiters(2)
    headway.cancel(parent)
    with pytest.raises(exceptions.TaskCancelledError):
        headway.get(parent)
    eventually(lambda: headway.available_resources().get("CPU") == 2)


def test_an_error_keeps_its_type_fields_and_traceback_through_a_chain(tmp_path):
    @headway.remote
    def read_settings():
        return (tmp_path / "missing").read_text()

    ref = headway.remote(lambda: headway.get(read_settings.remote())).remote()
    for _ in range(1000):
        ref = echo.remote(ref)
    with pytest.raises(
        FileNotFoundError, match=r"test_tasks.py.*read_settings\n +return \(tmp_path"
    ) as caught:
        headway.get(ref)
    assert isinstance(caught.value, exceptions.RayTaskError)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOENT, str(tmp_path / "missing"))


class AwkwardError(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"code {code}")
        self.detail, self.lock = detail, threading.Lock()


class FinalError(Exception):
    def __init_subclass__(cls):
        raise TypeError


def test_an_exception_that_cannot_be_pickled_or_subclassed_is_not_hidden():
    with pytest.raises(AwkwardError, match="code 7") as caught:
        headway.get(throw.remote(lambda: AwkwardError(7, detail="why")))
    assert caught.value.detail == "why"
    with pytest.raises(exceptions.RayTaskError, match="FinalError: no") as caught:
        headway.get(throw.remote(lambda: FinalError("no")))
    assert isinstance(caught.value.cause, FinalError)


def test_an_exception_that_is_false_keeps_its_type():
    class EmptyError(ValueError):
        def __len__(self):
            return 0

    with pytest.raises(ValueError, match="EmptyError"):
        headway.get(throw.remote(EmptyError))


@pytest.mark.parametrize(
    ("misuse", "error", "advice"),
    [
        (lambda: echo(1), TypeError, r"echo.remote\(...\)"),
        (lambda: echo.remote(), TypeError, "missing a required argument: 'value'"),
        (lambda: echo.remote(threading.Lock()), TypeError, "arguments of echo cannot be pickled"),
        (lambda: headway.get(headway.remote(threading.Lock).remote()), TypeError, "the result"),
        (lambda: headway.get([1]), TypeError, "takes refs"),
        (lambda: headway.wait(echo.remote(1)), TypeError, "list of refs"),
        (lambda: headway.wait([echo.remote(1)], num_returns=2), ValueError, "from 1 to 1"),
        (lambda: echo.options(num_cpus=float("nan")), ValueError, "num_cpus must be"),
        (lambda: echo.options(priority="high"), ValueError, "priority must be"),
        (lambda: echo.options(fallback_strategy=[]), ValueError, "fallback_strategy is not an"),
        (lambda: headway.init(), RuntimeError, "already in use"),
        (
            lambda: headway.get(echo.options(resources={"tpu": 1}).remote(1)),
            exceptions.TaskUnschedulableError,
            "declare more in headway.init",
        ),
    ],
)
def test_misuse_says_what_to_do(misuse, error, advice):
    with pytest.raises(error, match=advice):
        misuse()


@pytest.mark.parametrize("seed", range(3))
def test_workers_killed_at_random_give_right_results_or_a_named_error(tmp_path, seed):
    @headway.remote(max_retries=1)
    def node(number, *parents):
        (tmp_path / f"pid.{os.getpid()}").touch()
        time.sleep(0.002)
        return number + sum(parents) % 1009

    rng, refs, expected = random.Random(seed), [], []
    for number in range(300):
        parents = rng.sample(range(number), min(number, rng.randrange(3)))
        refs.append(node.remote(number, *(refs[parent] for parent in parents)))
        expected.append(number + sum(expected[parent] for parent in parents) % 1009)
    for finished in range(20, 300, 20):
        headway.wait(refs, num_returns=finished)
        if marks := sorted(tmp_path.glob("pid.*")):
            kill_worker(rng.choice(marks))

    right = 0
    for ref, value in zip(refs, expected, strict=True):
        try:
            assert headway.get(ref) == value
            right += 1
        except exceptions.WorkerCrashedError:
            pass
    assert right >= 20


def kill_worker(mark):
    mark.unlink()
    try:
        os.kill(int(mark.suffix[1:]), signal.SIGKILL)
    except ProcessLookupError:
        return


@headway.remote(max_retries=0)
def quick(number, surprise=None):
    """So short that many are prefetched to each worker."""
    return surprise() if surprise else number


def quick_ones_around(surprise):
    headway.get([quick.remote(n) for n in range(200)])
    return [quick.remote(n, surprise if n == 300 else None) for n in range(600)]


def test_short_tasks_are_not_held_up_behind_one_that_is_stuck_with_the_gil():
    refs = quick_ones_around(lambda: 10**10**10)
    stuck = refs.pop(300)
    assert headway.get(refs) == [n for n in range(600) if n != 300]
    headway.cancel(stuck, force=True)


@pytest.mark.parametrize("chained", [False, True])
@pytest.mark.parametrize("end", ["open", "cancel", "kill"])
def test_a_short_task_that_runs_long_holds_up_only_those_that_need_it(gate, chained, end):
    task, refs = quick.options(max_retries=1), [headway.put(7)]
    headway.get([task.remote(n) for n in range(200)])
    for n in range(1, 600):
        refs.append(
            task.remote(
                refs[-1] if chained else 7, (lambda: gate.wait() or 7) if n == 300 else None
            )
        )
    free = refs[:300] if chained else refs[:300] + refs[301:]
    assert set(headway.get(free)) == {7}
    if end == "cancel":
        headway.cancel(refs[300])
        with pytest.raises(exceptions.TaskCancelledError):
            headway.get(refs[-1 if chained else 300])
        return
    if end == "kill":
        os.kill(gate.waiters()[0], signal.SIGKILL)
    gate.open()
    assert set(headway.get(refs)) == {7}


def test_a_crash_fails_only_the_task_that_was_running():
    refs = quick_ones_around(crash)
    with pytest.raises(exceptions.WorkerCrashedError):
        headway.get(refs.pop(300))
    assert headway.get(refs) == [n for n in range(600) if n != 300]


@pytest.mark.parametrize(
    ("surprise", "error"),
    [(crash, exceptions.WorkerCrashedError), (lambda: 1 / 0, ZeroDivisionError)],
)
def test_a_failure_in_a_chain_of_short_tasks_reaches_all_later_ones(gate, surprise, error):
    refs = [held.remote(gate, 7)]
    for n in range(1, 600):
        refs.append(quick.remote(refs[-1], surprise if n == 300 else None))
    gate.open()
    assert headway.get(refs[:300]) == [7] * 300
    for ref in refs[300:]:
        with pytest.raises(error):
            headway.get(ref)


@embedded_only
def test_a_short_task_runs_at_most_once_whatever_is_cancelled_or_overtakes_it(tmp_path):
    log = tmp_path / "log"
    log.touch()

    @headway.remote
    def mark(number):
        os.write(file := os.open(log, os.O_WRONLY | os.O_APPEND), b"%d " % number)
        os.close(file)

    refs = []
    for number in range(3000):
        refs.append(
            mark.options(priority=-1).remote(number) if number % 97 == 0 else mark.remote(number)
        )
        if number % 50 == 49:
            headway.cancel(refs[-20])
    headway.wait(refs, num_returns=3000)
    ran = Counter(map(int, log.read_text().split()))
    assert set(ran.values()) == {1}
    assert {number % 50 for number in set(range(3000)) - set(ran)} <= {30}


def test_urgency_is_inherited_and_the_earliest_deadline_wins():
    seen = headway.remote(headway.current_urgency)
    outer = headway.remote(lambda: headway.get(seen.options(timeout=9999).remote()))
    with headway.urgency("bulk", timeout=500, tenant="acme") as urgency:
        assert headway.get(outer.remote()) == urgency
    assert headway.get(seen.remote()) == headway.Urgency()


@headway.remote(num_cpus=0, resources={"disk": 1})
def record(path, label, *after):
    """One of these runs at a time, whatever its class."""
    with path.open("a") as file:
        file.write(label)


def run_in_turn(gate, submit):
    blocker = held.options(num_cpus=0, resources={"disk": 1}).remote(gate)
    gate.waiters()
    refs = submit()
    gate.open()
    headway.get([blocker, *refs])


def test_tasks_start_in_order_of_priority(gate, tmp_path):
    log, priorities = tmp_path / "log", {"a": "bulk", "b": 0, "c": 1, "d": -1, "e": 0}
    run_in_turn(
        gate, lambda: [record.options(priority=p).remote(log, n) for n, p in priorities.items()]
    )
    assert log.read_text() == "dbeca"


def test_a_set_priority_is_donated_down_a_chain_and_a_default_one_is_not(gate, tmp_path):
    log, bulk = tmp_path / "log", record.options(priority="bulk")

    def submit():
        a, b, c = (bulk.remote(log, label) for label in "abc")
        d = bulk.remote(log, "d", c)
        headway.wait([b], timeout=0)
        return [a, b, record.remote(log, "n"), record.options(priority=-1).remote(log, "U", d)]

    run_in_turn(gate, submit)
    assert log.read_text() == "cdUnab"


def test_an_urgent_task_starts_while_bulk_tasks_hold_every_cpu(gate):
    bulk = [held.options(priority="bulk").remote(gate) for _ in range(3)]
    gate.waiters(2)
    assert headway.get([echo.remote(number) for number in range(200)]) == list(range(200))
    assert len(gate.waiters()) == 2
    gate.open()
    headway.get(bulk)


@embedded_only
def test_bulk_tasks_run_at_the_lowest_os_priority(gate):
    bulk = [held.options(priority="bulk").remote(gate) for _ in range(3)]
    assert {os.getpriority(os.PRIO_PROCESS, pid) for pid in gate.waiters(2)} == {19}
    assert headway.get(headway.remote(os.nice).remote(0)) == os.nice(0)
    assert len(gate.waiters()) == 2
    gate.open()
    headway.get(bulk)


@embedded_only
def test_an_urgent_get_donates_to_a_queued_bulk_task_and_its_children(gate):
    for _ in range(2):
        held.options(priority="bulk").remote(gate)
    ref = headway.remote(lambda: headway.get(echo.remote(4))).options(priority="bulk").remote()
    with headway.urgency("interactive"):
        assert headway.get(ref) == 4


def test_a_task_expires_while_an_actor_holds_its_resources():
    holder = headway.remote(Gate).options(num_cpus=2).remote("unused")
    eventually(lambda: "CPU" not in free_resources())
    with pytest.raises(exceptions.DeadlineExceeded):
        headway.get(echo.options(timeout=0.05).remote(1))
    headway.kill(holder)


def test_an_expired_task_is_dropped_while_it_waits(gate, tmp_path):
    held.options(num_cpus=2).remote(gate)
    with pytest.raises(exceptions.DeadlineExceeded):
        headway.get(held.options(timeout=0.05).remote(Gate(tmp_path / "never")))
    assert not list(tmp_path.glob("never*"))
