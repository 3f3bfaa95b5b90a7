"""The values of the metrics that users' code records in this process."""

import threading
from bisect import bisect_left
from collections.abc import Mapping
from typing import Literal, NamedTuple

MAX_SERIES = 2000
MAX_LABEL_LENGTH = 256

LabelPairs = tuple[tuple[str, str], ...]


class Definition(NamedTuple):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    description: str
    boundaries: tuple[float, ...] = ()


class Series(NamedTuple):
    definition: Definition
    labels: LabelPairs
    value: float
    """A histogram's sum."""
    counts: tuple[int, ...]
    """A histogram's count for each bucket, and one for the rest. They are not cumulative."""


class _Values:
    __slots__ = ("counts", "definition", "value")

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.value = 0.0
        self.counts = [0] * (len(definition.boundaries) + 1) if definition.boundaries else []


class CustomMetrics:
    """Keeps up to `MAX_SERIES`, since a label's values may come from requests. Thread-safe."""

    def __init__(self) -> None:
        self.process_labels: Mapping[str, str] = {}
        """Every series has these, unless it has its own values for them."""
        self._series: dict[tuple[object, LabelPairs], _Values] = {}
        self._dropped = 0
        self._lock = threading.RLock()  # a `__del__` that records may run while it is held

    def record(self, definition: Definition, labels: LabelPairs, value: float) -> None:
        """`labels` are sorted. Metrics that differ only in their descriptions are one."""
        key = (definition.name, definition.kind, definition.boundaries), labels
        with self._lock:
            if (values := self._series.get(key)) is None:
                if len(self._series) >= MAX_SERIES:
                    self._dropped += 1
                    return
                values = self._series[key] = _Values(definition)
            values.value = value if definition.kind == "gauge" else values.value + value
            if values.counts:
                values.counts[bisect_left(definition.boundaries, value)] += 1

    def read(self) -> tuple[list[Series], int]:
        """All series, and how many values were dropped for want of room."""
        with self._lock:
            return [
                Series(each.definition, self._complete(labels), each.value, tuple(each.counts))
                for (_, labels), each in self._series.copy().items()
            ], self._dropped

    def _complete(self, labels: LabelPairs) -> LabelPairs:
        pairs = sorted({**self.process_labels, **dict(labels)}.items())
        return tuple((name, value.encode(errors="replace").decode()) for name, value in pairs)


CUSTOM_METRICS = CustomMetrics()
