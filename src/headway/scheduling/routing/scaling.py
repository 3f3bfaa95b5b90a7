"""How many replicas a deployment should have."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum


class AggregationFunction(StrEnum):
    MEAN = "mean"
    MAX = "max"
    MIN = "min"


_AGGREGATES: dict[str, Callable[[list[float]], float]] = {
    "mean": lambda loads: sum(loads) / len(loads),
    "max": max,
    "min": min,
}


@dataclass(frozen=True, kw_only=True)
class AutoscalingConfig:
    min_replicas: int = 1
    max_replicas: int = 1
    initial_replicas: int | None = None
    target_ongoing_requests: float = 2
    """For each replica, running or waiting."""
    upscale_delay_s: float = 30
    downscale_delay_s: float = 600
    downscale_to_zero_delay_s: float | None = None
    look_back_period_s: float = 2
    """The load is aggregated over this long."""
    aggregation_function: str = "mean"
    upscaling_factor: float | None = None
    """Multiplies the number of replicas that one decision adds."""
    downscaling_factor: float | None = None
    upscale_smoothing_factor: float | None = None
    """An older name for `upscaling_factor`."""
    downscale_smoothing_factor: float | None = None
    smoothing_factor: float = 1
    """The default of both factors."""
    metrics_interval_s: float = 10
    """Has no effect."""

    def _clamp(self, replicas: int) -> int:
        return max(self.min_replicas, min(self.max_replicas, replicas))

    def _towards(self, current: int, needed: float) -> int:
        """However small a factor is, a step that is needed moves by at least one replica."""
        if needed > current:
            factor = self.upscaling_factor or self.upscale_smoothing_factor
        else:
            factor = self.downscaling_factor or self.downscale_smoothing_factor
        step = (needed - current) * (factor or self.smoothing_factor)
        wanted = math.ceil(round(current + step, 9))
        if math.ceil(needed) < current:
            wanted = min(wanted, current - 1)
        return self._clamp(max(wanted, needed > 0))


class Autoscaler:
    """Scales once the load has asked for it throughout the delay. From zero it scales at once."""

    def __init__(self) -> None:
        self._samples = deque[tuple[float, float]]()
        self._direction = 0
        self._since = 0.0

    def decide(self, config: AutoscalingConfig, current: int, load: float, now: float) -> int:
        """`load` is the number of unfinished calls."""
        samples = self._samples
        while samples and samples[0][0] <= now - config.look_back_period_s:
            samples.popleft()
        samples.append((now, load))
        aggregate = _AGGREGATES[config.aggregation_function]([load for _, load in samples])
        wanted = config._towards(current, aggregate / config.target_ongoing_requests)

        direction = (wanted > current) - (wanted < current)
        # Scaling to zero is a direction of its own, so any load at all restarts its delay.
        direction -= direction < 0 and not wanted
        if direction != self._direction:
            self._direction, self._since = direction, now
        if not current:
            return min(wanted, 1) if load else 0
        delay = config.upscale_delay_s if direction > 0 else config.downscale_delay_s
        if not wanted and config.downscale_to_zero_delay_s is not None:
            delay = config.downscale_to_zero_delay_s
        return wanted if now - self._since >= delay else current
