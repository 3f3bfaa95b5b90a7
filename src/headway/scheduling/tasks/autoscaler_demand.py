"""What to ask of an autoscaler that takes one request for the whole cluster."""

from collections import Counter
from collections.abc import Mapping

from headway.scheduling.tasks.resources import ResourceDemand

Bundles = Counter[ResourceDemand]

EXPIRY_SECONDS = 5.0
"""A holder that has been silent for this long is taken for dead."""
REFUSAL_SECONDS = 120.0
"""How long a refusal is remembered. Limits change, and another shape may have been at fault."""


class AutoscalerDemand:
    """Merges the tasks that programs hold back with what users have asked for.

    Ray's autoscaler ignores a request that its largest cluster could not fit, and does not say how
    large that is. So held tasks ask only to double the cluster, and bisect after a refusal.
    """

    def __init__(self) -> None:
        self._held: dict[str, tuple[Bundles, float]] = {}  # by holder, with when it was heard
        self._refused = Bundles()
        self._refused_at = 0.0

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def hold(self, holder: str, bundles: Bundles, now: float) -> None:
        """Replaces what this holder said before."""
        self._held[holder] = bundles, now

    def refused(self, request: Bundles, now: float) -> None:
        self._refused, self._refused_at = request, now

    def request(self, floor: Bundles, total: Mapping[str, float], now: float) -> Bundles:
        """`floor` is the users' request, and `total` what the cluster has now."""
        self._held = {
            holder: (bundles, heard)
            for holder, (bundles, heard) in self._held.items()
            if bundles and now - heard < EXPIRY_SECONDS
        }
        if now - self._refused_at >= REFUSAL_SECONDS:
            self._refused = Bundles()
        held = sum((bundles for bundles, _ in self._held.values()), Bundles())
        return floor | (held & Bundles({shape: self._most(shape, total) for shape in held}))

    def _most(self, shape: ResourceDemand, total: Mapping[str, float]) -> int:
        """Nothing, if none fits: such tasks are not held, so the autoscaler sees them itself."""
        amounts = shape.amounts().items()
        fitting = int(min((total.get(name, 0) / amount for name, amount in amounts), default=0))
        too_many = self._refused[shape]
        if not too_many:
            return 2 * fitting
        # What fits alone can still be too much beside the other shapes.
        return min(2 * fitting, (fitting + too_many) // 2 if fitting < too_many else too_many // 2)
