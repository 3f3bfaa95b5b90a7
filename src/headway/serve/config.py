"""`autoscaling_config` takes this, or a dict of its fields."""

from headway.scheduling.routing.scaling import AutoscalingConfig

__all__ = ["AutoscalingConfig"]
