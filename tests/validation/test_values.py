import math

import numpy as np
import pytest

from headway.exceptions import InvalidRequest
from headway.validation.values import SECONDS, TEXT, OptionChecker, int_rule, positive_rule

CHECKER = OptionChecker(
    name=TEXT, wait=SECONDS, count=int_rule("from 1 to 3", 1, 3), size=positive_rule("above 0")
)


def test_options_that_pass_are_returned_without_those_left_as_none():
    given = {"name": "a", "wait": 0, "count": 3, "size": 0.5, "anything": object}
    assert CHECKER.given(given | {"other": None}, known=list(given)) == given


@pytest.mark.parametrize(
    ("name", "expected", "values"),
    [
        ("name", "a non-empty string", ["", 1]),
        ("wait", "a number of seconds, 0 or more", [-1, True, math.nan, math.inf, 10**400, "1"]),
        ("count", "from 1 to 3", [0, 4, 2.0, True, np.int64(2)]),
        ("size", "above 0", [0, math.inf]),
    ],
)
def test_a_refusal_names_the_option_its_rule_and_the_start_of_its_value(name, expected, values):
    for value in values:
        with pytest.raises(InvalidRequest) as caught:
            CHECKER.given({name: value})
        assert str(caught.value) == f"{name} must be {expected}; got {repr(value)[:60]}"
        assert caught.value.field == name


def test_an_unknown_option_is_refused_with_the_known_ones():
    with pytest.raises(InvalidRequest, match=r"^wait is not an option here; .* are name, size$"):
        CHECKER.given({"wait": 1}, known=["name", "size"])
