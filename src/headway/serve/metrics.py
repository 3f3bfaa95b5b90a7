"""`headway.util.metrics`, with the tags that Ray Serve reserves for the replica that records."""

from typing import Any, Self

from headway.exceptions import InvalidRequest
from headway.telemetry.custom import CUSTOM_METRICS
from headway.util import metrics

__all__ = ["Counter", "Gauge", "Histogram"]

_RESERVED = ("deployment", "replica", "application")


class _ServeMetric(metrics.Metric):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _refuse_reserved(self._tag_keys)

    @property
    def info(self) -> dict[str, Any]:
        own, replica = super().info, CUSTOM_METRICS.process_labels
        keys = tuple(key for key in _RESERVED if key in replica)
        tags = {**own["default_tags"], **replica}
        return {**own, "tag_keys": keys + own["tag_keys"], "default_tags": tags}

    def set_default_tags(self, default_tags: metrics.Tags) -> Self:
        _refuse_reserved(tuple(default_tags))
        return super().set_default_tags(default_tags)

    def _missing_tag(self, key: str) -> str:
        """Ray Serve fills in `route` itself. A replica here does not know it."""
        return "" if key == "route" else super()._missing_tag(key)


class Counter(_ServeMetric, metrics.Counter):
    """A total that only rises."""


class Gauge(_ServeMetric, metrics.Gauge):
    """The last value that was set."""


class Histogram(_ServeMetric, metrics.Histogram):
    """Counts values in buckets, whose upper ends are `boundaries`."""


def _refuse_reserved(keys: tuple[str, ...]) -> None:
    for key in _RESERVED:
        if key in keys:
            raise InvalidRequest(f"the tag {key} is reserved: every replica sets it itself")
