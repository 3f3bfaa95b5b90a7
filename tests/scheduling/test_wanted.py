from headway.scheduling.resources import Demand
from headway.scheduling.wanted import EXPIRY_SECONDS, Bundles, Wanted

CPU, GPU = Demand.named({"CPU": 1}), Demand.named({"CPU": 1, "GPU": 1})
NOTHING = Bundles()


def test_holders_add_up_and_the_users_request_is_a_floor():
    wanted = Wanted()
    wanted.hold("a", Bundles({CPU: 9}), now=0)
    wanted.hold("a", Bundles({CPU: 2}), now=0)
    wanted.hold("b", Bundles({CPU: 3, Demand(): 7}), now=0)
    assert wanted.request(Bundles({CPU: 4, GPU: 1}), {"CPU": 8}, now=0) == {CPU: 5, GPU: 1}
    assert wanted.request(Bundles({CPU: 40}), {"CPU": 8}, now=0) == {CPU: 40}


def test_a_silent_holder_expires():
    wanted = Wanted()
    wanted.hold("dead", Bundles({CPU: 2}), now=0)
    wanted.hold("alive", Bundles({CPU: 3}), now=1)
    assert wanted.request(NOTHING, {"CPU": 8}, now=EXPIRY_SECONDS) == {CPU: 3}
    assert wanted.request(NOTHING, {"CPU": 8}, now=EXPIRY_SECONDS + 1) == {}
    assert not wanted.is_holding


def test_a_backlog_asks_to_double_what_fits_and_for_less_once_refused():
    wanted, backlog, total = Wanted(), Bundles({CPU: 1000, GPU: 1000}), {"CPU": 7}
    wanted.hold("a", backlog, now=0)
    assert wanted.request(NOTHING, total, now=0) == {CPU: 16, GPU: 2}
    wanted.refused()
    assert wanted.request(NOTHING, total, now=0) == {CPU: 12, GPU: 1}

    wanted.hold("a", NOTHING, now=0)
    assert wanted.request(NOTHING, total, now=0) == {}
    wanted.hold("a", backlog, now=0)
    assert wanted.request(NOTHING, total, now=0) == {CPU: 16, GPU: 2}
