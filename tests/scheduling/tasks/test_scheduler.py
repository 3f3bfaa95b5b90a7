"""The task scheduler and the actors' mailbox, on a fake clock."""

from collections import Counter
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.scheduling.starvation import Starvation
from headway.scheduling.tasks.mailbox import BatchLimits, Mailbox, QueuedCall
from headway.scheduling.tasks.resources import ResourceDemand
from headway.scheduling.tasks.scheduler import Task, TaskScheduler, TaskState
from headway.urgency import Urgency

TOTAL = ResourceDemand.of(2, 1, {"disk": 1})
IDS = count(1)


def scheduler():
    return TaskScheduler(TOTAL, Starvation(10, 0.05))


def add(tasks, priority=0, cpus=1, gpus=0, tenant="", after=(), now=0, is_actor=False):
    id = next(IDS)
    urgency = Urgency(priority, None, tenant)
    task = Task(range(id, id + 1), ResourceDemand.of(cpus, gpus, {}), urgency, is_actor)
    tasks.add(task, [other.outputs[0] for other in after], now)
    return task


def start_all(tasks, now=0):
    return list(iter(lambda: tasks.start_next(now), None))


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["add", "add", "finish", "block", "unblock", "donate"]),
            st.integers(0, 99),
            st.sampled_from([-1, 0, 10]),
            st.sampled_from([0, 0.3, 1, 2]),
            st.sampled_from([0, 0, 0.5, 1]),
        ),
        max_size=80,
    )
)
def test_every_task_runs_after_its_inputs_and_all_resources_come_back(script):
    tasks, live, inputs = scheduler(), [], {}

    def finish(task, now):
        assert not set(inputs[task]) & set(live)
        live.remove(task)
        tasks.remove(task, now)
        tasks.resolve(task.outputs[0], now)

    def started():
        return [task for task in live if task.state in (TaskState.RUNNING, TaskState.BLOCKED)]

    for now, (action, choice, priority, cpus, gpus) in enumerate(script):
        running = started()
        if action == "add":
            after = live[choice % 7 :: 5]
            live.append(add(tasks, priority, cpus, gpus, after=after, now=now))
            inputs[live[-1]] = after
        elif action == "donate":
            tasks.donate([task.outputs[0] for task in live[-1:]], priority, now)
        elif running:
            task = running[choice % len(running)]
            if action == "finish":
                finish(task, now)
            elif action == "block":
                tasks.block(task, ())
            else:
                tasks.unblock(task)
        start_all(tasks, now)
        assert sum(task.demand.gpus for task in started()) <= TOTAL.gpus
    while live:
        finish(started()[0], 99)
        start_all(tasks, 99)
    assert tasks.resources.available() == TOTAL
    assert not tasks.producers


def test_bulk_tasks_lend_their_cpus_but_not_their_gpus():
    tasks = scheduler()
    bulk = [add(tasks, 10, gpus=1), add(tasks, 10), add(tasks, 10)]
    assert start_all(tasks) == bulk[:2]
    _, *urgent = add(tasks, gpus=1), add(tasks), add(tasks), add(tasks)
    assert start_all(tasks) == urgent[:2]


def test_small_tasks_do_not_starve_a_wide_one_unless_an_actor_is_in_its_way():
    for is_actor in (False, True):
        tasks = scheduler()
        add(tasks, is_actor=is_actor)
        start_all(tasks)
        _, small = add(tasks, cpus=2), add(tasks)
        assert start_all(tasks) == ([small] if is_actor else [])


def test_alike_tasks_are_reserved_in_order_and_unreserved_to_their_places():
    tasks = scheduler()
    leader, first, second, third = (add(tasks, cpus=2) for _ in range(4))
    add(tasks, 1, cpus=2)
    start_all(tasks)
    assert tasks.reserve(leader, leader, 9, bool, 0) == [first, second, third]
    tasks.unreserve(third, 0)
    tasks.unreserve(second, 0)
    tasks.start_reserved(leader, first, 1, 1)
    assert start_all(tasks) == []
    tasks.remove(first, 2)
    assert start_all(tasks) == [second]


def test_reserving_follows_a_chain_and_yields_to_other_demands():
    tasks = scheduler()
    leader = add(tasks, cpus=2)
    consumer = add(tasks, cpus=2, after=[leader])
    start_all(tasks)
    assert tasks.reserve(leader, leader, 9, bool, 0) == [consumer]
    tasks.unreserve(consumer, 0)
    assert tasks.consumers(leader.outputs[0]) == [consumer]
    add(tasks, cpus=1)
    assert tasks.reserve(leader, leader, 9, bool, 0) == []


def run_one_by_one(tasks, until, seconds):
    now, served = 0, []
    while now < until:
        task = tasks.start_next(now)
        now += seconds(task)
        tasks.remove(task, now)
        served.append(task)
    return served


def test_tenants_share_the_seconds():
    tasks = scheduler()
    for tenant in ["slow"] * 200 + ["quick"] * 200:
        add(tasks, cpus=2, tenant=tenant)
    served = run_one_by_one(tasks, 200, lambda task: 4 if task.urgency.tenant == "slow" else 1)
    assert Counter(task.urgency.tenant for task in served) == {"slow": 25, "quick": 100}


def test_starved_tasks_get_a_twentieth_of_the_time():
    tasks = scheduler()
    for priority in [-1] * 1200 + [0, 10] * 100:
        add(tasks, priority, cpus=2)
    served = Counter(task.urgency.priority for task in run_one_by_one(tasks, 110, lambda _: 0.1))
    assert (served[0], served[10]) == pytest.approx((25, 25), abs=2)


@given(
    st.lists(st.tuples(st.sampled_from([None, "a", "b"]), st.integers(-2, 2), st.integers(1, 9)))
)
def test_a_mailbox_serves_each_call_once_best_first_in_batches_that_fit(asks):
    mailbox = Mailbox(
        {"a": BatchLimits(9, 0, sum), "b": BatchLimits(3, 0, len)}, Starvation(10, 0.05)
    )
    waiting = [QueuedCall("me", Urgency(priority), pool, item) for pool, priority, item in asks]
    for call in waiting:
        mailbox.add(call, 0)
    while turn := mailbox.take(0):
        assert turn[0] is min(waiting, key=lambda call: call.urgency.priority)
        assert len({(call.pool, call.urgency.priority_class) for call in turn}) == 1
        size = sum(call.item for call in turn) if turn[0].pool == "a" else len(turn)
        assert size <= {None: 1, "a": 9, "b": 3}[turn[0].pool]
        for call in turn:
            waiting.remove(call)
        mailbox.finish(turn, 0, 0)
    assert not waiting


def test_starved_calls_get_a_twentieth_of_an_actors_time():
    mailbox, served = Mailbox({}, Starvation(10, 0.05)), Counter()
    for priority in [0] * 1200 + [10] * 100:
        mailbox.add(QueuedCall("me", Urgency(priority), None), 0)
    for tick in range(1100):
        turn = mailbox.take(tick / 10)
        mailbox.finish(turn, 0.1, (tick + 1) / 10)
        served[turn[0].urgency.priority] += 1
    assert served[10] == pytest.approx(50, abs=2)
