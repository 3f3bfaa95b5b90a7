"""Checks of the values that users pass in. Each failure is an `InvalidRequest` that names the
field, says what it must be, and shows what arrived."""

import math
import re
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeGuard

from headway.exceptions import InvalidRequest

Json = dict[str, Any]

_SURROGATE = re.compile(r"[\ud800-\udfff]")


def is_whole_number(value: object) -> TypeGuard[int]:
    """True for NumPy's integers too, and false for booleans."""
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def is_finite_number(value: object) -> TypeGuard[float]:
    """False for booleans, NaN, infinities and integers too large for a float."""
    try:
        return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:
        return False


def refusal(field: str, requirement: str, value: object) -> InvalidRequest:
    """Completes "`field` must ...". A request's value can be huge, so `reprlib` abbreviates it."""
    return InvalidRequest(f"{field} must {requirement}; got {reprlib.repr(value)}", field)


def whole_number(field: str, value: object, low: float, high: float) -> int:
    """Checks the range, and returns a plain `int` even for a NumPy scalar."""
    if is_whole_number(value) and low <= value <= high:
        return int(value)
    raise refusal(field, f"be a whole number from {low} to {high}", value)


def number(field: str, value: object, low: float, high: float) -> float:
    """Checks the range, and returns a plain `float` even for a NumPy scalar."""
    if is_finite_number(value) and low <= value <= high:
        return float(value)
    raise refusal(field, f"be a number from {low} to {high}", value)


def well_formed(text: str) -> str:
    """Replaces each lone surrogate with U+FFFD. JavaScript leaves one where it cuts an emoji."""
    return text if text.isascii() else _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)


class InvalidType(InvalidRequest, TypeError):
    """A value has the wrong type. For most of these Ray raises `TypeError`, else `ValueError`."""


def is_a(kind: Any) -> Callable[[object], bool]:
    return lambda value: isinstance(value, kind)


class Rule(NamedTuple):
    accepts: Callable[[Any], object]
    expected: str
    """Completes "NAME must be ..."."""
    has_type: Callable[[Any], object] = is_a(object)
    """A refused value that fails this too is an `InvalidType`."""

    def check(self, name: str, value: object) -> None:
        if not self.accepts(value):
            kind = InvalidRequest if self.has_type(value) else InvalidType
            raise kind(f"{name} must be {self.expected}; got {value!r:.60}", name)


def int_rule(expected: str, low: int, high: float = math.inf) -> Rule:
    """Accepts only a plain `int`, since an option is stored and sent as it was given."""
    return Rule(lambda n: type(n) is int and low <= n <= high, expected, is_a(int))


def number_rule(expected: str, low: float = 0, high: float = math.inf) -> Rule:
    return Rule(lambda n: is_finite_number(n) and low <= n <= high, expected, is_a(Real))


def positive_rule(expected: str) -> Rule:
    return Rule(lambda n: is_finite_number(n) and n > 0, expected, is_a(Real))


BOOLEAN = Rule(is_a(bool), "True or False", is_a(bool))
TEXT = Rule(lambda value: isinstance(value, str) and value, "a non-empty string", is_a(str))
SECONDS = number_rule("a number of seconds, 0 or more")


class OptionChecker:
    """Checks options by name. An option without a rule may have any value."""

    def __init__(self, **rules: Rule) -> None:
        self._rules = rules

    def check(self, name: str, value: object) -> None:
        if rule := self._rules.get(name):
            rule.check(name, value)

    def given(
        self, options: Mapping[str, Any], known: Collection[str] | None = None
    ) -> dict[str, Any]:
        """Checks and returns the options that are not None. Refuses a name outside `known`."""
        given = {name: value for name, value in options.items() if value is not None}
        for name, value in given.items():
            if known is not None and name not in known:
                raise InvalidRequest(
                    f"{name} is not an option here; the options are {', '.join(known)}", name
                )
            self.check(name, value)
        return given


@contextmanager
def renamed_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Rewords an `InvalidRequest` in the caller's terms.

    `names` maps Headway's name for a field to the caller's, such as a flag or a header.
    """
    try:
        yield
    except InvalidRequest as error:
        if error.field is None or error.field not in names:
            raise
        renamed = names[error.field]
        message = str(error).replace(error.field, renamed, 1)
        if renamed not in message:
            message = f"{renamed}: {message}"
        error.args, error.field = (message,), renamed
        raise
