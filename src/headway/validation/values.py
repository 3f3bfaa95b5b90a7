"""Checks of a caller's values, and the wording of a refusal."""

import reprlib
from numbers import Integral
from typing import TypeGuard

from headway.exceptions import InvalidRequest
from headway.urgency import is_finite_number


def is_whole_number(value: object) -> TypeGuard[int]:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def refusal(field: str, requirement: str, value: object) -> InvalidRequest:
    """Completes "`field` must ...", and shows what arrived, cut short if it is large."""
    return InvalidRequest(f"{field} must {requirement}; got {reprlib.repr(value)}", field)


def whole_number(field: str, value: object, low: float, high: float) -> int:
    """Checks the value, and unwraps one of NumPy's."""
    if is_whole_number(value) and low <= value <= high:
        return int(value)
    raise refusal(field, f"be a whole number from {low} to {high}", value)


def number(field: str, value: object, low: float, high: float) -> float:
    """Checks the value, and unwraps one of NumPy's."""
    if is_finite_number(value) and low <= value <= high:
        return float(value)
    raise refusal(field, f"be a number from {low} to {high}", value)
