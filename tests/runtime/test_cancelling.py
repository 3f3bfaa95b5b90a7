"""Whether cancelling reaches what the work has submitted."""

import asyncio

import pytest

import headway
from headway.exceptions import TaskCancelledError
from tests.runtime.conftest import Gate, eventually

pytestmark = pytest.mark.usefixtures("runtime")


@headway.remote
class Nursery:
    """Runs children until it is told to end them, and keeps their refs."""

    def __init__(self):
        self.may_end, self.refs, self.running = asyncio.Event(), None, False

    async def child(self):
        self.running = True
        await self.may_end.wait()
        return "finished"

    def keep(self, refs):
        self.refs = refs

    def is_ready(self):
        return self.running and self.refs is not None

    def end(self):
        self.may_end.set()

    def children(self):
        return self.refs


def submit_children(nursery, gate):
    """A call to an actor, a task that runs, and a task that waits for both."""
    running = headway.remote(lambda: gate.wait() or "finished").options(num_cpus=0).remote()
    call = nursery.child.remote()
    refs = [call, running, headway.remote(lambda *_: "finished").remote(call, running)]
    nursery.keep.remote(refs)
    return refs


def parent(nursery, gate):
    headway.get(submit_children(nursery, gate))


@headway.remote
class Sync:
    def call(self, nursery, gate):
        parent(nursery, gate)

    def stream(self, nursery, gate):
        yield parent(nursery, gate)

    @headway.batch
    def batch(self, nurseries, gates):
        return [parent(nurseries[0], gates[0])]

    def ping(self):
        pass


@headway.remote
class Async:
    async def call(self, nursery, gate):
        await asyncio.gather(*submit_children(nursery, gate))

    async def stream(self, nursery, gate):
        yield await asyncio.gather(*submit_children(nursery, gate))

    async def ping(self):
        pass


def outcome(ref):
    try:
        return headway.get(ref)
    except TaskCancelledError:
        return "cancelled"


def start(submit, gate):
    nursery = Nursery.remote()
    ref = submit(nursery, gate)
    gate.waiters()
    eventually(lambda: headway.get(nursery.is_ready.remote()))
    return nursery, ref, headway.get(nursery.children.remote())


def assert_children(are_cancelled, nursery, gate, children):
    if not are_cancelled:
        nursery.end.remote()
        gate.open()
    assert list(map(outcome, children)) == ["cancelled" if are_cancelled else "finished"] * 3


@pytest.mark.parametrize(
    ("cls", "method"),
    [(Sync, "call"), (Sync, "stream"), (Sync, "batch"), (Async, "call"), (Async, "stream")],
    ids=["sync", "sync stream", "batch", "async", "async stream"],
)
def test_an_actors_children_are_cancelled_only_if_it_is_recursive(cls, method, tmp_path):
    actor = cls.options(max_concurrency=3).remote()
    for recursive in (False, True):
        gate = Gate(tmp_path / str(recursive))
        nursery, ref, children = start(getattr(actor, method).remote, gate)
        headway.cancel(ref, recursive=recursive)
        headway.get(actor.ping.remote())  # the actor has received the cancellation
        if cls is Async:
            assert outcome(ref.completed() if method == "stream" else ref) == "cancelled"
        assert_children(recursive and method != "batch", nursery, gate, children)


def test_a_borrower_can_cancel_a_call_and_spare_its_children(gate):
    actor = Async.remote()  # it owns the children, and would end with its last handle
    nursery, ref, children = start(actor.call.remote, gate)
    headway.get(headway.remote(lambda refs: headway.cancel(refs[0], recursive=False)).remote([ref]))
    assert outcome(ref) == "cancelled"
    assert_children(False, nursery, gate, children)


@pytest.mark.parametrize("recursive", [False, True])
def test_a_tasks_children_are_cancelled_only_if_it_is_recursive(recursive, gate):
    nursery, ref, children = start(headway.remote(parent).remote, gate)
    headway.cancel(ref, recursive=recursive)
    assert outcome(ref) == "cancelled"
    assert_children(recursive, nursery, gate, children)
