"""Values for the option `scheduling_strategy`, besides "DEFAULT" and "SPREAD"."""

from headway.runtime.placement import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

__all__ = ["NodeAffinitySchedulingStrategy", "PlacementGroupSchedulingStrategy"]
