import pickle

import pytest

import headway
from headway import exceptions
from headway.scheduling.slots import CONTROL
from headway.urgency import PriorityClass


def test_a_block_inherits_what_it_leaves_out_and_the_earliest_deadline_wins():
    with headway.urgency("bulk", timeout=5, tenant="acme") as outer:
        with headway.urgency(-3, timeout=1000):
            assert headway.current_urgency() == headway.Urgency(-3, outer.deadline, "acme")
        with headway.urgency(timeout=1) as inner:
            assert inner.priority == 10
            assert inner.deadline < outer.deadline
    assert headway.current_urgency() == headway.Urgency()


@pytest.mark.parametrize(
    ("priority", "expected"),
    [("interactive", "INTERACTIVE"), (-1e-9, "INTERACTIVE"), (-0.0, "NORMAL"), (1e300, "BULK")],
)
def test_the_class_follows_the_sign(priority, expected):
    with headway.urgency(priority) as urgency:
        assert urgency.priority_class is PriorityClass[expected]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("priority", v) for v in ("high", float("nan"), float("inf"), 10**400, True, [])],
        *[("timeout", v) for v in (-1, float("nan"), "5")],
        *[("tenant", v) for v in ("", 7)],
    ],
)
def test_a_bad_value_is_refused_by_name(field, value):
    with pytest.raises(exceptions.InvalidRequest, match=f"^{field} must be"):
        headway.Urgency().override(**{field: value})


def test_no_caller_can_have_the_priority_of_the_systems_own_calls():
    assert CONTROL < headway.Urgency().override(CONTROL).priority < -1e308


def test_an_error_keeps_its_field_through_pickling():
    error = pickle.loads(pickle.dumps(exceptions.InvalidRequest("too long", "prompt")))
    assert (str(error), error.field) == ("too long", "prompt")
