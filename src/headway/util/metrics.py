"""A program's own counters, gauges and histograms. `/metrics` shows those of deployments.

A metric's name there starts with `ray_`, as in Ray.
"""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar, Literal, Self

from headway.exceptions import InvalidRequest
from headway.telemetry.custom import CUSTOM_METRICS, MAX_LABEL_LENGTH, Definition
from headway.validation.values import TEXT, Rule, is_a, positive_rule, well_formed

__all__ = ["Counter", "Gauge", "Histogram", "Metric"]

_MAX_BOUNDARIES = 200
_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]{0,199}")
_LABEL = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]{0,199}")
_STRING = Rule(is_a(str), "a string", is_a(str))
_NUMBER = Rule(is_a(Real), "a number", is_a(Real))
_TAG_KEYS = Rule(is_a(tuple), 'a tuple of strings, such as ("model",)', is_a(tuple))

Tags = Mapping[str, str]


class Metric:
    """Each value needs a string for every one of `tag_keys`: its own, or a default."""

    _kind: ClassVar[Literal["counter", "gauge", "histogram"]]

    def __init__(
        self, name: str, description: str = "", tag_keys: tuple[str, ...] | None = None
    ) -> None:
        TEXT.check("name", name)
        _STRING.check("description", description)
        self._tag_keys = tag_keys or ()
        _TAG_KEYS.check("tag_keys", self._tag_keys)
        self._labels = _labels(self._tag_keys, is_histogram=self._kind == "histogram")
        self._default_tags: dict[str, str] = {}
        self._definition = Definition(name, self._kind, well_formed(description))
        self._is_kept = bool(_NAME.fullmatch(name))
        if not self._is_kept:  # Ray too only warns
            warnings.warn(
                f"Invalid metric name {name!r:.60}, so its values are discarded: use up to 200 "
                "letters, digits, _ and :, and no digit first",
                stacklevel=2,
            )

    @property
    def info(self) -> dict[str, Any]:
        return {
            "name": self._definition.name,
            "description": self._definition.description,
            "tag_keys": self._tag_keys,
            "default_tags": self._default_tags,
        }

    def set_default_tags(self, default_tags: Tags) -> Self:
        """Replaces the defaults, and returns the metric."""
        for key, value in default_tags.items():
            if key not in self._tag_keys:
                raise InvalidRequest(f"{key!r} is not among the tag_keys {self._tag_keys}")
            _STRING.check(f"the tag {key}", value)
        self._default_tags = dict(default_tags)
        return self

    def _record(self, value: float, tags: Tags | None) -> None:
        given, labels = {**self._default_tags, **tags} if tags else self._default_tags, []
        for label, key in self._labels:
            text = given[key] if key in given else self._missing_tag(key)
            if type(text) is not str:
                _STRING.check(f"the tag {key}", text)
                text = "".join(text)  # an enum's class would not unpickle in the server
            labels.append((label, text[:MAX_LABEL_LENGTH]))
        if self._is_kept:
            CUSTOM_METRICS.record(self._definition, tuple(labels), float(value))

    def _missing_tag(self, key: str) -> str:
        raise InvalidRequest(
            f"{self._definition.name} has no value for the tag {key}; give it in tags= or with "
            "set_default_tags"
        )


class Counter(Metric):
    """A total that only rises."""

    _kind = "counter"

    def inc(self, value: float = 1.0, tags: Tags | None = None) -> None:
        _NUMBER.check("value", value)
        if not 0 < value < math.inf:
            raise InvalidRequest(f"value must be finite and above 0; got {value}", "value")
        self._record(value, tags)


class Gauge(Metric):
    """The last value that was set."""

    _kind = "gauge"

    def set(self, value: float | None, tags: Tags | None = None) -> None:
        """None changes nothing."""
        if value is not None:
            _NUMBER.check("value", value)
            self._record(value, tags)


class Histogram(Metric):
    """Counts values in buckets, whose upper ends are `boundaries`."""

    _kind = "histogram"

    def __init__(
        self,
        name: str,
        description: str = "",
        boundaries: Sequence[float] | None = None,
        tag_keys: tuple[str, ...] | None = None,
    ) -> None:
        super().__init__(name, description, tag_keys)
        self.boundaries = [] if boundaries is None else list(boundaries)
        ends = set(self.boundaries) - {math.inf}  # the last bucket is always there
        for end in ends:
            positive_rule("above 0").check("each of the boundaries", end)
        if not 0 < len(ends) <= _MAX_BOUNDARIES:
            raise InvalidRequest(
                f"a histogram needs 1 to {_MAX_BOUNDARIES} boundaries, such as [0.1, 1, 10]",
                "boundaries",
            )
        self._definition = self._definition._replace(boundaries=tuple(sorted(map(float, ends))))

    @property
    def info(self) -> dict[str, Any]:
        return {**super().info, "boundaries": self.boundaries}

    def observe(self, value: float, tags: Tags | None = None) -> None:
        _NUMBER.check("value", value)
        if not math.isnan(value):  # it fits no bucket, and would spoil the sum for good
            self._record(value, tags)


def _labels(tag_keys: tuple[str, ...], *, is_histogram: bool) -> list[tuple[str, str]]:
    """Each key's name in Prometheus, with the key, sorted."""
    labels: dict[str, str] = {}
    for key in tag_keys:
        _STRING.check("a tag key", key)
        label = re.sub(r"[^a-zA-Z0-9_]", "_", key)
        is_taken = labels.setdefault(label, key) != key or (is_histogram and label == "le")
        if is_taken or not _LABEL.fullmatch(label):
            raise InvalidRequest(f"the tag key {key!r:.60} cannot be a label in Prometheus")
    return sorted(labels.items())
