import pytest

from headway.scheduling.tasks.autoscaler_demand import (
    EXPIRY_SECONDS,
    REFUSAL_SECONDS,
    AutoscalerDemand,
    Bundles,
)
from headway.scheduling.tasks.resources import ResourceDemand

CPU, GPU = ResourceDemand.named({"CPU": 1}), ResourceDemand.named({"CPU": 1, "GPU": 1})
NOTHING = Bundles()


def test_submitters_add_up_and_the_users_request_is_a_floor():
    demand = AutoscalerDemand()
    demand.hold("a", Bundles({CPU: 9}), now=0)
    demand.hold("a", Bundles({CPU: 2}), now=0)
    demand.hold("b", Bundles({CPU: 3, ResourceDemand(): 7}), now=0)
    assert demand.request(Bundles({CPU: 4, GPU: 1}), {"CPU": 8}, now=0) == {CPU: 5, GPU: 1}
    assert demand.request(Bundles({CPU: 40}), {"CPU": 8}, now=0) == {CPU: 40}


def test_a_silent_submitter_expires():
    demand = AutoscalerDemand()
    demand.hold("dead", Bundles({CPU: 2}), now=0)
    demand.hold("alive", Bundles({CPU: 3}), now=1)
    assert demand.request(NOTHING, {"CPU": 8}, now=EXPIRY_SECONDS) == {CPU: 3}
    assert demand.request(NOTHING, {"CPU": 8}, now=EXPIRY_SECONDS + 1) == {}
    assert not demand.is_holding


def test_a_backlog_asks_to_double_what_fits_and_forgets_an_old_refusal():
    demand, backlog = AutoscalerDemand(), Bundles({CPU: 1000, GPU: 1000})
    demand.refused(Bundles({CPU: 10}), now=0)
    for now, count in ((0, 8), (REFUSAL_SECONDS, 14)):
        demand.hold("a", backlog, now)
        assert demand.request(NOTHING, {"CPU": 7}, now) == {CPU: count}


@pytest.mark.parametrize(("cpus", "limit"), [(1, 1), (1, 3), (100, 110), (2, 500)])
def test_a_backlog_finds_the_autoscalers_limit(cpus, limit):
    demand = AutoscalerDemand()
    demand.hold("a", Bundles({CPU: 1000}), now=0)
    for _ in range(20):
        request = demand.request(NOTHING, {"CPU": cpus}, now=0)
        if request[CPU] > limit:
            demand.refused(request, now=0)
        else:
            cpus = request[CPU]
    assert request == {CPU: limit}


def test_shapes_that_do_not_fit_together_ask_for_less():
    demand = AutoscalerDemand()
    demand.hold("a", Bundles({CPU: 1000, GPU: 1000}), now=0)
    demand.refused(Bundles({CPU: 8, GPU: 2}), now=0)
    assert demand.request(NOTHING, {"CPU": 8, "GPU": 2}, now=0) == {CPU: 4, GPU: 1}
