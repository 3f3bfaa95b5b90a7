"""The cost of a decision hardly grows with the variety of what waits, and the order is the same."""

import sys
from random import Random

import pytest

from headway.scheduling import queue
from headway.scheduling.starvation import Starvation
from headway.scheduling.tasks import scheduler as tasks
from headway.scheduling.tasks.mailbox import BatchLimits, Mailbox, QueuedCall
from headway.scheduling.tasks.resources import UNIT, BundleRef, ResourceDemand, ResourcePool
from headway.scheduling.tasks.scheduler import Task, TaskScheduler, TaskState
from headway.urgency import Urgency

TOTAL = ResourceDemand(4 * UNIT, 2 * UNIT, (("disk", UNIT), ("memory", UNIT)))


def lines_run(function, *arguments):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(before)
    return count


def memory(random):
    return (("memory", random.randrange(UNIT // 2, UNIT)),)


KINDS = {
    "tenants": lambda n, random: (ResourceDemand(UNIT), Urgency(0, None, str(n))),
    "priorities": lambda n, random: (ResourceDemand(UNIT), Urgency(random.random())),
    "cpus": lambda n, random: (ResourceDemand(UNIT + n), Urgency()),
    "gpus": lambda n, random: (ResourceDemand(UNIT, UNIT - n), Urgency()),
    "memory": lambda n, random: (ResourceDemand(UNIT, 0, memory(random)), Urgency()),
    "groups": lambda n, random: (ResourceDemand(UNIT, place=BundleRef(n // 2, -1)), Urgency()),
    "everything": lambda n, random: (
        ResourceDemand(random.randrange(2 * UNIT), random.randrange(UNIT), memory(random)),
        Urgency(random.uniform(-1, 1), None, str(n)),
    ),
}


def run_tasks(kind, count):
    """Drives a scheduler as a dispatcher does. Time passes, so less urgent priorities starve."""
    scheduler, random, running = TaskScheduler(TOTAL, Starvation(10, 0.05)), Random(0), []

    def start_all(now):
        while task := scheduler.start_next(now):
            running.append(task)
            assert not scheduler.reserve(task, task, 1, lambda _: False, now)

    for n in range(count):
        demand, urgency = KINDS[kind](n, random)
        if demand.place:
            scheduler.bundles.setdefault(demand.place.group, [ResourcePool(ResourceDemand(UNIT))])
        scheduler.add(Task(range(n, n + 1), demand, urgency, False), (), 0)
        start_all(0)
    for now in range(count):
        scheduler.remove(task := running.pop(0), now)
        if task.demand.place:
            assert len(scheduler.in_group(task.demand.place.group)) < 2
        start_all(now)
    assert not scheduler.producers


def run_calls(kind, count):
    mailbox, random = Mailbox({"pool": BatchLimits(4, 0, len)}, Starvation(10, 0.05)), Random(0)
    urgencies = [KINDS.get(kind, KINDS["cpus"])(n, random)[1] for n in range(count)]
    calls = [QueuedCall("me", urgency, random.choice([None, "pool"])) for urgency in urgencies]
    for call in calls:
        mailbox.add(call, 0)
    for call in calls if kind == "donations" else ():
        mailbox.donate(call, -1, 0)
    while turn := mailbox.take(0):
        mailbox.finish(turn, 1, 0)
        count -= len(turn)
    assert not count


@pytest.mark.parametrize(
    ("run", "kind"),
    [(run_tasks, kind) for kind in KINDS]
    + [(run_calls, kind) for kind in ("tenants", "priorities", "donations")],
)
def test_the_work_for_each_item_hardly_grows_with_their_number(run, kind):
    few, many = (lines_run(run, kind, count) / count for count in (100, 800))
    assert many < 2 * few


def decisions(seed):
    """What a scheduler decides over a random sequence of all its operations."""
    random, scheduler = Random(seed), TaskScheduler(TOTAL, Starvation(3, 0.3))
    for group in (1, 2):
        scheduler.bundles[group] = [ResourcePool(TOTAL), ResourcePool(TOTAL)]
    places = [None] * 4 + [BundleRef(1, -1), BundleRef(1, 0), BundleRef(1, 1), BundleRef(2, -1)]
    customs = [(), (), (("disk", UNIT),), (("memory", 3000),), (("disk", 1), ("memory", 8000))]
    demands = [
        ResourceDemand(
            random.choice([0, 1, 1, 2, 3]) * UNIT,
            random.choice([0, 0, 4000, UNIT]),
            random.choice(customs),
            random.choice(places),
        )
        for _ in range(random.choice([3, 10, 60]))
    ]
    made = []
    for step in range(600):
        now, action = step / 10, random.random() - 0.3 * (step % 300 < 150)
        live = list(scheduler.producers.values())
        task = random.choice(
            [each for each in live if each.state is not TaskState.QUEUED] or [None]
        )
        if action < 0.25 or not task:
            urgency = Urgency(random.choice([-1, 0, 0, 0, 5]), None, random.choice("aaaabcde"))
            task = Task(range(step, step + 1), random.choice(demands), urgency, action < -0.25)
            scheduler.add(task, (), now)
        elif action < 0.3:
            scheduler.donate(random.choice(live).outputs, random.choice([-2, 0]), now)
        elif action < 0.35:
            scheduler.remove(random.choice(live), now)
        elif action < 0.45 and not task.is_actor:
            scheduler.block(task, random.choice(live).outputs)
        elif action < 0.55:
            scheduler.unblock(task)
        elif not task.is_actor and (reserved := scheduler.reserve(task, task, 3, bool, now)):
            made.append([each.outputs for each in reserved])
            for each in reversed(reserved[1:]):
                scheduler.unreserve(each, now)
            scheduler.start_reserved(task, reserved[0], 0.5, now)
        else:
            scheduler.remove(task, now)
        while random.random() < 0.9 and (task := scheduler.start_next(now)):
            bundles = scheduler.bundles[task.demand.place.group] if task.demand.place else []
            made.append((step, task.outputs, task.gpus, [task.pool is each for each in bundles]))
    return made


@pytest.mark.parametrize("seed", range(10))
def test_the_indexes_decide_as_looking_at_every_head_does(seed, monkeypatch):
    found = []
    for few in (10**6, 6, 0):
        monkeypatch.setattr(tasks, "FEW_DEMANDS", few)
        monkeypatch.setattr(queue, "FEW_TENANTS", few // 2)
        found.append(decisions(seed))
    assert found[0] == found[1] == found[2]
    assert len(found[0]) > 30
