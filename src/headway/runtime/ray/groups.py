"""Placement groups on Ray."""

from typing import Any

from headway.runtime.options import ResourceOptions


def ray_strategy(options: ResourceOptions) -> dict[str, Any]:
    return {}
