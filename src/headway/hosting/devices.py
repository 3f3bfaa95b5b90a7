"""The `device` option of a served model, which may name cores, and a device for each stage."""

import os
import re

import psutil

from headway.exceptions import InvalidRequest
from headway.llm.devices import check_device

_CORES = re.compile(r"cpu:(\d{1,4})(?:-(\d{1,4}))?")


def one_for_each(device: str, stages: int) -> list[str]:
    devices = [name.strip() for name in device.split(",")] if isinstance(device, str) else [device]
    if len(devices) not in (1, stages):
        raise InvalidRequest(
            f"device must name one device, or one for each stage, and there are {stages}; "
            f"got {device!r:.60}",
            "device",
        )
    return devices * (stages // len(devices))


def occupy(device: str) -> str:
    """Confines this process to the cores that it names, if any.

    Returns the engine's device. "auto" is left for `choose_device`, since it depends on the model.
    """
    if not (isinstance(device, str) and (named := _CORES.fullmatch(device))):
        return check_device(device)
    cores = set(range(int(named[1]), int(named[2] or named[1]) + 1))
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    if not (cores and cores <= allowed):
        raise InvalidRequest(
            f"device must name cores among {sorted(allowed)}; got {device!r}", "device"
        )
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cores)
    return "cpu"
