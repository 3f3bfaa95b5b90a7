import asyncio
import multiprocessing
import os
import signal
import threading
import time

import psutil
import pytest

import headway
from headway import exceptions
from headway.runtime.session import current_backend
from tests.runtime.conftest import Gate, embedded_only, eventually

pytestmark = pytest.mark.usefixtures("runtime")


@headway.remote
class Log:
    def __init__(self, *first):
        self.entries = list(first)

    def add(self, entry):
        self.entries.append(entry)
        return len(self.entries)

    def read(self):
        return self.entries

    def run(self, function):
        return function()

    def stream(self):
        yield from self.entries

    @headway.method(num_returns=2)
    def ends(self):
        return self.entries[0], self.entries[-1]


def later(gate, value):
    return headway.remote(lambda: gate.wait() or value).remote()


def test_calls_run_in_order_and_share_state():
    log = Log.remote()
    assert headway.get([log.add.remote(n) for n in range(2000)]) == list(range(1, 2001))
    assert headway.get(log.ends.remote()) == [0, 1999]
    assert [headway.get(ref) for ref in log.stream.remote()] == list(range(2000))


def test_a_call_waits_for_its_inputs_and_only_better_calls_pass_it(gate):
    log = Log.remote()
    log.add.remote(later(gate, "first"))
    log.add.remote("second")
    assert headway.get(log.add.options(priority=-1).remote("urgent")) == 1
    gate.open()
    assert headway.get(log.read.remote()) == ["urgent", "first", "second"]


def test_replies_and_handles_can_be_passed_on(gate):
    log, other = Log.remote(), Log.remote()
    pending = log.run.remote(lambda: gate.wait() or 41)
    plus_one = headway.remote(lambda n: n + 1).remote(pending)
    headway.get(other.add.remote([pending, log]))
    use = headway.remote(lambda other: headway.get(other.read.remote())[0])
    del log, pending
    gate.open()
    pending, log = headway.get(use.remote(other))
    del other
    assert headway.get([plus_one, pending, log.add.remote(0)]) == [42, 41, 1]


def test_an_error_leaves_the_actor_running():
    log = Log.remote()
    failed = log.run.remote(lambda: 1 / 0)
    for ref in (failed, log.add.remote(failed)):
        with pytest.raises(ZeroDivisionError):
            headway.get(ref)
    assert headway.get(log.add.remote(0)) == 1


def test_a_constructor_that_raises_shows_its_traceback():
    @headway.remote(max_restarts=5)
    class Broken:
        def __init__(self):
            raise KeyError("no such model")

        def ping(self): ...

    with pytest.raises(exceptions.ActorDiedError, match=r"(?s)in __init__.*no such model"):
        headway.get(Broken.remote().ping.remote())


def test_an_actor_ends_with_its_last_handle_but_finishes_its_calls(gate):
    log = Log.options(num_cpus=2).remote()
    pid = log.run.remote(lambda: gate.wait() or os.getpid())
    del log
    gate.open()
    pid = headway.get(pid)
    eventually(lambda: not psutil.pid_exists(pid))
    eventually(lambda: headway.available_resources().get("CPU") == 2)


def test_names_and_namespaces():
    first = Log.options(name="log").remote("a")
    Log.options(name="log", namespace="other", lifetime="detached").remote("b")
    find = headway.remote(lambda space: headway.get(headway.get_actor("log", space).read.remote()))
    assert headway.get([find.remote(None), find.remote("other")]) == [["a"], ["b"]]
    assert Log.options(name="log", get_if_exists=True).remote() == first
    with pytest.raises(ValueError, match="already named"):
        Log.options(name="log").remote()
    headway.kill(first)
    with pytest.raises(ValueError, match="no actor is named 'log'"):
        headway.get_actor("log")


def test_a_name_that_is_no_string_is_refused():
    for arguments in (["log"], None), ("log", ["other"]):
        with pytest.raises(exceptions.InvalidRequest, match="must be a non-empty string"):
            headway.get_actor(*arguments)


def test_kill_fails_running_and_later_calls(gate):
    log = Log.options(max_restarts=-1).remote()
    running = log.run.remote(gate.wait)
    gate.waiters()
    headway.kill(log)
    for ref in (running, log.read.remote()):
        with pytest.raises(exceptions.ActorDiedError, match="it was killed"):
            headway.get(ref)


@pytest.mark.parametrize("retries", [0, 1])
def test_a_restart_runs_the_constructor_again(gate, retries):
    log = Log.options(max_restarts=1, max_task_retries=retries).remote(headway.put("new"))
    headway.get(log.add.remote("old"))
    running = log.run.remote(lambda: gate.wait() or 1)
    os.kill(gate.waiters()[0], signal.SIGKILL)
    gate.open()
    if retries:
        assert headway.get(running) == 1
    else:
        with pytest.raises(exceptions.RayActorError, match="max_task_retries"):
            headway.get(running)
    assert headway.get(log.read.remote()) == ["new"]
    with pytest.raises(exceptions.ActorDiedError):
        headway.get(log.run.remote(lambda: os._exit(1)))


def test_a_threaded_actor_runs_calls_at_once():
    @headway.remote(max_concurrency=4)
    class Meeting:
        def __init__(self):
            self.barrier = threading.Barrier(4)

        def meet(self):
            return self.barrier.wait()

    meeting = Meeting.remote()
    for _ in range(50):
        assert sorted(headway.get([meeting.meet.remote() for _ in range(4)])) == [0, 1, 2, 3]


@headway.remote
class Waiter:
    def __init__(self):
        self.event, self.inside, self.most = asyncio.Event(), 0, 0

    async def wait(self):
        self.inside += 1
        await self.event.wait()
        return headway.current_urgency().priority

    def release(self):
        self.event.set()

    def waiting(self):
        return self.inside

    async def visit(self, box):
        self.inside += 1
        self.most = max(self.most, self.inside)
        await asyncio.sleep(await box[0])
        self.inside -= 1
        return self.most

    async def stream(self):
        for number in range(3):
            yield number


def test_an_async_actor_interleaves_calls_each_with_its_own_urgency():
    waiter = Waiter.remote()
    waiting = [waiter.wait.options(priority=n).remote() for n in range(100)]
    eventually(lambda: headway.get(waiter.waiting.remote()) == 100)
    headway.cancel(waiting[0])
    with pytest.raises(exceptions.TaskCancelledError):
        headway.get(waiting[0])
    waiter.release.remote()
    assert headway.get(waiting[1:]) == list(range(1, 100))
    assert headway.get(list(waiter.stream.remote())) == [0, 1, 2]


def test_max_concurrency_bounds_an_async_actor():
    waiter = Waiter.options(max_concurrency=3).remote()
    assert max(headway.get([waiter.visit.remote([headway.put(0.01)]) for _ in range(20)])) <= 3


def test_queued_calls_are_ordered_cancelled_expired_and_donated_to(gate):
    log = Log.remote()
    log.run.remote(gate.wait)
    gate.waiters()
    bulk = [log.add.options(priority="bulk").remote(label) for label in "abc"]
    normal = log.add.remote("n")
    log.add.options(priority=-1).remote("i")
    with headway.urgency(-0.5):
        headway.wait([bulk[1]], timeout=0)
    expired, cancelled = log.add.options(timeout=0.02).remote("x"), log.add.remote("y")
    headway.cancel(cancelled)
    with pytest.raises(exceptions.TaskCancelledError):
        headway.get(cancelled)
    with pytest.raises(exceptions.DeadlineExceeded):
        headway.get(expired)
    gate.open()
    headway.get([*bulk, normal])
    assert headway.get(log.read.remote()) == list("iabnc")


@pytest.mark.parametrize("error", [StopIteration, asyncio.CancelledError, GeneratorExit])
def test_any_exception_reaches_the_caller_and_spares_the_actor(error):
    def throw():
        raise error

    log = Log.options(max_concurrency=2).remote()
    for _ in range(3):
        with pytest.raises(exceptions.RayTaskError) as caught:
            headway.get(log.run.remote(throw))
        assert type(caught.value.cause) is error


def test_an_actor_that_is_dropped_cleans_up_and_its_class_keeps_its_constants(tmp_path):
    @headway.remote
    class Tidy:
        WORD = "done"

        def ping(self): ...

        def __del__(self):
            (tmp_path / Tidy.WORD).touch()

    headway.get(Tidy.remote().ping.remote())
    eventually((tmp_path / "done").exists)


@embedded_only
def test_a_priority_is_donated_through_a_running_task_and_a_running_call(gate):
    first, last = Log.remote(), Log.remote()
    last.run.remote(gate.wait)
    gate.waiters()
    last.add.remote("normal")
    arrived = Gate(gate.path.with_name("arrived"))
    arrived.open()

    def inner():
        ref = last.add.remote("donated")
        arrived.wait()
        headway.get(ref)
        return True

    task = headway.remote(lambda: headway.get(first.run.remote(inner)))
    ref = task.options(priority="bulk").remote()
    arrived.waiters()
    with headway.urgency("interactive"):
        assert headway.wait([ref], timeout=0.5)[0] == []
    gate.open()
    assert headway.get(ref)
    assert headway.get(last.read.remote()) == ["donated", "normal"]


def test_cancelling_a_running_call_cancels_what_it_submitted(gate):
    ref = Log.remote().run.remote(lambda: headway.get(later(gate, 1)))
    gate.waiters()
    headway.cancel(ref)
    with pytest.raises(exceptions.TaskCancelledError):
        headway.get(ref)


def test_misuse_says_what_to_do():
    with pytest.raises(TypeError, match=r"Log.remote\(...\)"):
        Log()
    with pytest.raises(TypeError, match=r"actor.add.remote\(...\)"):
        Log.remote().add(1)
    with pytest.raises(AttributeError, match="Log has no method write"):
        Log.remote().write.remote()
    with pytest.raises(exceptions.ActorDiedError, match="this machine has"):
        headway.get(Log.options(num_cpus=3).remote().read.remote())


class Pools:
    def __init__(self, gate):
        self.gate, self.order = gate, []

    def _run(self, items):
        self.order += items
        self.gate.wait()
        time.sleep(0.1)
        return [item * 10 for item in items]

    @headway.batch(max_batch_size=1)
    def a(self, items):
        return self._run(items)

    @headway.batch(max_batch_size=1)
    def b(self, items):
        return self._run(items)

    def read(self):
        return self.order


class AsyncPools(Pools):
    @headway.batch(max_batch_size=1)
    async def b(self, items):
        return await asyncio.to_thread(self._run, items)


def submit_the_pinned_items(pools, gate):
    refs = []
    for item, priority in enumerate([1, 1, 1, 2, 10, 0, 1, 11, 1]):
        refs.append(getattr(pools, "aabaaaabb"[item]).options(priority=priority).remote(item))
        gate.waiters()
    # Calls arrive in order, so once this one has been dropped the actor has all the others.
    headway.wait([pools.read.options(timeout=0, priority=99).remote()])
    gate.open()
    assert headway.get(refs) == [item * 10 for item in range(9)]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("cls", [Pools, AsyncPools])
@pytest.mark.parametrize("sender", ["task", "fork", "spawn"])
def test_all_pools_of_an_actor_share_one_order(gate, sender, cls):
    if sender == "fork" and current_backend().is_cluster:
        pytest.skip("Ray cannot be used after a fork")
    created = headway.remote(name="pools")(cls).remote(gate)
    pools = headway.get_actor("pools") if cls is AsyncPools else created  # both kinds of handle
    if sender == "task":
        headway.get(headway.remote(submit_the_pinned_items).remote(pools, gate))
    else:
        context = multiprocessing.get_context(sender)
        child = context.Process(target=submit_the_pinned_items, args=(pools, gate))
        child.start()
        child.join()
        assert child.exitcode == 0
    assert headway.get(pools.read.remote()) == [0, 5, 1, 2, 6, 8, 3, 4, 7]


def letters(words):
    return sum(map(len, words))


@headway.remote
class Words:
    def hold(self, gate):
        gate.wait()

    @headway.batch(max_batch_size=10, batch_size_fn=letters)
    def group(self, words):
        if "bad" in words:
            raise ValueError("a bad word")
        return [(tuple(words), headway.current_urgency())] * len(words)

    @headway.batch(max_batch_size=3, batch_wait_timeout_s=3600)
    def threes(self, items):
        return [len(items)] * len(items)

    @headway.batch(batch_wait_timeout_s=0.01)
    def short(self, items):
        return []

    @headway.batch
    def keyed(self, items):
        return dict.fromkeys(items, 1)


def in_one_go(gate, words, submit):
    words.hold.remote(gate)
    gate.waiters()
    refs = submit()
    headway.wait([words.hold.options(timeout=0).remote(gate)])
    gate.open()
    return refs


def test_a_batch_is_sized_by_its_function_and_holds_one_class(gate):
    words = Words.remote()
    asks = [("aaaa", 0, 100), ("z", 5, None), ("bbbbbb", 0, 900), ("cc", 0, None), ("y", 1, None)]
    refs = in_one_go(
        gate,
        words,
        lambda: [words.group.options(priority=p, timeout=t).remote(word) for word, p, t in asks],
    )
    batches, urgencies = zip(*headway.get(refs), strict=True)
    assert batches == (("aaaa", "bbbbbb"), ("y", "z"), ("aaaa", "bbbbbb"), ("cc",), ("y", "z"))
    assert urgencies[0].deadline > time.monotonic() + 200


def test_an_item_that_fails_harms_no_other(gate):
    words = Words.remote()
    items = ["a", "bad", "c", "far too long", None, "f"]
    refs = in_one_go(gate, words, lambda: [words.group.remote(item) for item in items])
    for index, error, cause in [
        (1, ValueError, "bad word"),
        (3, ValueError, "size is 12"),
        (4, TypeError, "len"),
    ]:
        with pytest.raises(error, match=cause):
            headway.get(refs[index])
    assert [headway.get(refs[index])[0] for index in (0, 2, 5)] == [("a",), ("c", "f"), ("c", "f")]


def test_a_batch_waits_to_fill_and_blocks_nothing_meanwhile():
    words = Words.remote()
    refs = [words.threes.remote(n) for n in range(2)]
    with pytest.raises(ValueError, match="1 items gave 0 results"):
        headway.get(words.short.remote(0))
    with pytest.raises(TypeError, match="got a dict"):
        headway.get(words.keyed.remote(0))
    assert headway.get([*refs, words.threes.remote(2)]) == [3, 3, 3]


def test_code_in_one_process_awaits_a_batch_function_an_item_at_a_time():
    @headway.batch(max_batch_size=3)
    async def divide(tops, bottoms):
        return [(top / bottom, len(tops)) for top, bottom in zip(tops, bottoms, strict=True)]

    async def main():
        calls = [divide(6, bottoms=bottom) for bottom in (1, 2, 3, 0, 6)]
        return await asyncio.gather(*calls, return_exceptions=True)

    *whole, failed, alone = asyncio.run(main())
    assert (whole, type(failed), alone) == ([(6, 3), (3, 3), (2, 3)], ZeroDivisionError, (1, 1))


@embedded_only
def test_a_batch_function_still_works_after_every_task_of_its_loop_was_cancelled():
    running = asyncio.Event()

    @headway.batch
    async def echo(items):
        if items == ["stuck"]:
            running.set()
            await asyncio.Future()
        return items

    async def main():
        stuck = asyncio.create_task(echo("stuck"))
        await running.wait()
        others = {stuck, *asyncio.all_tasks()} - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.wait(others)
        return await echo("later")

    assert asyncio.run(main()) == "later"


def test_an_item_that_its_pool_refuses_is_answered_though_the_method_is_retried():
    @headway.remote(max_task_retries=1)
    class Model:
        @headway.method(retry_exceptions=True)
        @headway.batch(max_batch_size=4, batch_size_fn=lambda texts: sum(map(len, texts)))
        def echo(self, texts):
            return texts

    model = Model.remote()
    with pytest.raises(ValueError, match="max_batch_size"):
        headway.get(model.echo.remote("harbour"))
    assert headway.get(model.echo.remote("tide")) == "tide"


def test_a_concurrency_group_runs_its_calls_in_order_of_urgency(runtime, gate):
    @headway.remote(concurrency_groups={"io": 1})
    class Log(list):
        @headway.method(concurrency_group="io")
        def add(self, entry, gate=None):
            if gate:
                gate.wait()
            self.append(entry)

        def read(self):
            return list(self)

    log = Log.remote()
    calls = [log.add.remote("first", gate)]
    gate.waiters()
    calls += [log.add.options(priority=name).remote(name) for name in ("bulk", "interactive")]
    assert headway.get(log.read.options(priority="bulk").remote()) == []
    gate.open()
    headway.get(calls)
    assert headway.get(log.read.remote()) == ["first", "interactive", "bulk"]
    with pytest.raises(exceptions.InvalidRequest, match="not among the actor's concurrency_groups"):
        headway.get(log.read.options(concurrency_group="oi").remote())
    with pytest.raises(exceptions.InvalidRequest, match="add is in the concurrency_group 'io'"):
        Log.options(concurrency_groups={"oi": 1}).remote()
