"""How many replicas a deployment should have."""

import math
from collections import deque
from dataclasses import dataclass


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
    """The load is the mean over this long."""

    def _clamp(self, replicas: int) -> int:
        return max(self.min_replicas, min(self.max_replicas, replicas))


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
        mean = sum(load for _, load in samples) / len(samples)
        wanted = config._clamp(math.ceil(mean / config.target_ongoing_requests))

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
