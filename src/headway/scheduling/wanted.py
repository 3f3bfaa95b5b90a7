"""What to ask of an autoscaler that takes one request for the whole cluster."""

from collections import Counter
from collections.abc import Mapping

from headway.scheduling.resources import Demand

Bundles = Counter[Demand]

EXPIRY_SECONDS = 5.0
"""A holder that has been silent for this long is taken for dead."""
_GROWTH = 2.0
_BACKOFF = 0.75


class Wanted:
    """Merges the tasks that programs hold back with what users have asked for.

    Ray's autoscaler ignores a request that its largest cluster could not fit, and does not say how
    large that is. So held tasks ask only to double the cluster, and for less after each refusal.
    """

    def __init__(self) -> None:
        self._held: dict[str, tuple[Bundles, float]] = {}  # by holder, with when it was heard
        self._growth = _GROWTH

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def hold(self, holder: str, bundles: Bundles, now: float) -> None:
        """Replaces what this holder said before."""
        self._held[holder] = bundles, now

    def refused(self) -> None:
        self._growth *= _BACKOFF

    def request(self, floor: Bundles, total: Mapping[str, float], now: float) -> Bundles:
        """`floor` is the users' request, and `total` what the cluster has now."""
        self._held = {
            holder: (bundles, heard)
            for holder, (bundles, heard) in self._held.items()
            if bundles and now - heard < EXPIRY_SECONDS
        }
        if not self._held:
            self._growth = _GROWTH
        held = sum((bundles for bundles, _ in self._held.values()), Bundles())
        del held[Demand()]  # it fits any cluster
        for shape, count in held.items():
            fitting = min(total.get(name, 0) // amount for name, amount in shape.amounts().items())
            held[shape] = min(count, int(self._growth * (fitting + 1)))
        return floor | held
