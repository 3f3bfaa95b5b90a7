"""The cluster-wide settings of Ray that urgency between programs depends on."""

from collections.abc import Mapping
from typing import Any

_LEASE = "worker_lease_timeout_milliseconds"
_IDLE = "idle_worker_killing_time_threshold_ms"

TAKING_TURNS = {_LEASE: 20, _IDLE: 10_000}
"""A program keeps the workers that it has leased while it has work, so leases must be short. Ray
would then end workers between two leases, unless it lets them idle for longer."""


def lacking(config: Mapping[str, Any]) -> dict[str, int]:
    """What a cluster that was started with `config` should set too."""
    lacks = {name: value for name, value in TAKING_TURNS.items() if name not in config}
    if int(config.get(_LEASE, 0)) > TAKING_TURNS[_LEASE]:
        lacks[_LEASE] = TAKING_TURNS[_LEASE]
    return lacks
