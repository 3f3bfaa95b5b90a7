"""Values for the option `scheduling_strategy`, besides "DEFAULT" and "SPREAD"."""

from headway.runtime.placement import PlacementGroupSchedulingStrategy

__all__ = ["PlacementGroupSchedulingStrategy"]
