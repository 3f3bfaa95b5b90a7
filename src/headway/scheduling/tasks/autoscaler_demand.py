"""What to ask of an autoscaler that takes one request for the whole cluster."""

from collections import Counter
from collections.abc import Mapping

from headway.scheduling.tasks.resources import ResourceDemand

Bundles = Counter[ResourceDemand]
"""How many bundles of each shape."""

EXPIRY_SECONDS = 5.0
"""A submitter that has not reported for this long is presumed dead."""
REFUSAL_SECONDS = 120.0
"""A refusal is forgotten after this long: limits change, and another shape may have caused it."""


class AutoscalerDemand:
    """Merges the tasks that submitters hold back with the users' `request_resources`.

    Ray's autoscaler ignores a request that its largest cluster could not fit, and does not say how
    large that is. So held tasks ask only to double the cluster, and bisect after a refusal.
    """

    def __init__(self) -> None:
        self._held: dict[str, tuple[Bundles, float]] = {}  # by submitter, with the report's time
        self._refused = Bundles()
        self._refused_at = 0.0

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def hold(self, submitter: str, bundles: Bundles, now: float) -> None:
        """Replaces the submitter's last report of the tasks that it holds."""
        self._held[submitter] = bundles, now

    def refused(self, request: Bundles, now: float) -> None:
        self._refused, self._refused_at = request, now

    def request(self, floor: Bundles, total: Mapping[str, float], now: float) -> Bundles:
        """`floor` is the users' request, and `total` what the cluster has now."""
        self._held = {
            submitter: (bundles, reported_at)
            for submitter, (bundles, reported_at) in self._held.items()
            if bundles and now - reported_at < EXPIRY_SECONDS
        }
        if now - self._refused_at >= REFUSAL_SECONDS:
            self._refused = Bundles()
        held = sum((bundles for bundles, _ in self._held.values()), Bundles())
        return floor | (held & Bundles({shape: self._most(shape, total) for shape in held}))

    def _most(self, shape: ResourceDemand, total: Mapping[str, float]) -> int:
        """How many of a shape to ask for. 0 if the cluster fits none: a task of that shape waits
        inside Ray, where the autoscaler sees it."""
        amounts = shape.amounts().items()
        fitting = int(min((total.get(name, 0) / amount for name, amount in amounts), default=0))
        too_many = self._refused[shape]
        if not too_many:
            return 2 * fitting
        # What fits alone can still be too much beside the other shapes.
        return min(2 * fitting, (fitting + too_many) // 2 if fitting < too_many else too_many // 2)
