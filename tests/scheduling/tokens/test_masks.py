import pytest

from headway.scheduling.tokens.limits import SchedulerPolicy
from headway.scheduling.tokens.masks import MESSAGE_SECONDS, MaskDemand, MaskPlanner, MaskRole
from headway.urgency import PriorityClass
from tests.scheduling.tokens.simulation import Simulation

URGENT, NORMAL, BULK = PriorityClass


def planner(**policy):
    planner = MaskPlanner(SchedulerPolicy(64, **policy))
    planner.stepped(0.02)  # so it waits for 0.01
    return planner


def roles(demands):
    return [demand.role for demand in demands]


def test_each_tenant_has_quick_masks_up_to_the_wait_and_one_slow_grammar():
    greedy = [MaskDemand(NORMAL, "greedy", seconds) for seconds in (1, 1, 0.006, 0.006, 0.001)]
    other = [MaskDemand(NORMAL, "other", seconds) for seconds in (0.006, 1)]
    planner().plan(greedy + other, NORMAL, now=0)
    assert roles(greedy) == [MaskRole.SLOW, None, MaskRole.QUICK, None, MaskRole.QUICK]
    assert roles(other) == [MaskRole.QUICK, MaskRole.SLOW]


def test_slow_grammars_take_turns():
    masks, demands, served = planner(), [MaskDemand(NORMAL, "a", 1) for _ in range(3)], []
    for now in range(1, 7):
        (started,) = masks.plan(demands, NORMAL, now)
        assert masks.plan(demands, NORMAL, now) == []
        masks.answered(started, 1, NORMAL, now)
        served.append(demands.index(started))
    assert served == [0, 1, 2, 0, 1, 2]


def test_worse_classes_masks_keep_within_the_guard_until_they_lead():
    masks, demands = planner(max_slowdown=1.05), [MaskDemand(BULK, "a"), MaskDemand(NORMAL, "b")]
    spent = 0
    for tick in range(10_000):
        for started in masks.plan(demands, URGENT, now := tick / 1000):
            assert roles(demands).count(None) == 1
            assert started.role is MaskRole.WORSE
            masks.answered(started, 0.01, URGENT, now)
            spent += 0.01 + MESSAGE_SECONDS
    assert 0.045 < spent / 10 < 0.052
    assert len(masks.plan(demands, BULK, now)) == 2


@pytest.mark.parametrize(("accepted", "least", "most"), [(0, 0.09, 0.11), (4, 1, 1)])
def test_drafts_that_are_not_accepted_get_few_masks(accepted, least, most):
    masks, demand, asked = planner(), MaskDemand(NORMAL, "a", role=MaskRole.QUICK), []
    for _ in range(1000):
        asked.append(seconds := masks.draft_seconds(demand, [demand], accepted))
        masks.drafted(demand, 10 if seconds else 0, seconds)
    assert max(asked) == 0.002
    assert least <= sum(map(bool, asked)) / 1000 <= most
    demand.role = MaskRole.SLOW
    assert masks.draft_seconds(demand, [demand], accepted) == 0


def test_a_sequence_that_awaits_its_mask_sits_out_and_keeps_worse_work_waiting():
    simulation = Simulation()
    late, other = simulation.add(3, max_tokens=9), simulation.add(3, max_tokens=4)
    simulation.step()
    late.awaits_mask = True
    simulation.run(until=lambda: simulation.tokens_of(other) == 4)
    assert simulation.tokens_of(late) == 1

    simulation.add(3, priority=10)
    assert simulation.scheduler.plan(simulation.now) == []
    late.awaits_mask = False
    simulation.run()
    assert simulation.tokens_of(late) == 9


def test_a_starvation_step_waits_for_a_starved_sequences_mask():
    simulation = Simulation(starvation_seconds=0.1)
    starved = simulation.add(3, priority=10)
    simulation.step()
    starved.awaits_mask = True
    simulation.add(3, max_tokens=200, priority=-10)
    simulation.run(until=lambda: simulation.now > 0.5)
    assert simulation.tokens_of(starved) == 1
    starved.awaits_mask = False
    assert simulation.step().is_starvation_step
