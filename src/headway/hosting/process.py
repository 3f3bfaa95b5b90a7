"""Sets up a model replica's process: the cores or GPU that it uses, and its heap."""

import ctypes
import fcntl
import gc
import os
import re
from contextlib import suppress
from itertools import count
from urllib.parse import quote

import psutil

from headway.deployments.replica.context import timeline_tag
from headway.device.lock import DeviceLock
from headway.device.machine import visible_gpus
from headway.engine.devices import check_device
from headway.engine.options import EngineOptions
from headway.exceptions import InvalidRequest
from headway.runtime.session import current_backend
from headway.validation.values import refusal

_CORES = re.compile(r"cpu:(\d{1,4})(?:-(\d{1,4}))?")


def stage_devices(device: str, stages: int) -> list[str]:
    """The `device` option names one device for all stages, or one for each."""
    devices = [name.strip() for name in device.split(",")] if isinstance(device, str) else [device]
    if len(devices) not in (1, stages):
        raise InvalidRequest(
            f"device must name one device, or one for each stage, and there are {stages}; "
            f"got {device!r:.60}",
            "device",
        )
    return devices * (stages // len(devices))


def bind_to_device(device: str) -> str:
    """Confines this process to the cores that `device` names, or to one GPU if it names none.

    Returns the engine's device. "auto" is left for `choose_device`, since it depends on the model.
    """
    if not (isinstance(device, str) and (named := _CORES.fullmatch(device))):
        if check_device(device) != "cpu":
            _choose_gpu(device)
        return device
    cores = set(range(int(named[1]), int(named[2] or named[1]) + 1))
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    if not (cores and cores <= allowed):
        raise refusal("device", f"name cores among {sorted(allowed)}", device)
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cores)
    return "cpu"


def device_lock(options: EngineOptions, device: str) -> DeviceLock:
    starvation = options.starvation_seconds, options.starvation_share
    return DeviceLock(current_backend().scratch, device, *starvation, tag=timeline_tag())


def _choose_gpu(device: str) -> None:
    """Hides every GPU but the one with the fewest models. It works only before CUDA is first used.

    A replica that reserved no GPU sees them all, so every such replica would take the first.
    """
    gpus, (_, _, index) = visible_gpus(), device.partition(":")
    if not (candidates := gpus[int(index) :][:1] if index else gpus):
        return
    taken = next(gpu for slot in count() for gpu in candidates if _lock_gpu_slot(gpu, slot))
    if not index:
        os.environ["CUDA_VISIBLE_DEVICES"] = taken


def _lock_gpu_slot(gpu: str, slot: int) -> bool:
    """Each model on a GPU locks one file, which it holds until its process ends."""
    path = current_backend().scratch / f"gpu-{quote(gpu, safe='')}.{slot}"
    file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(file)
        return False
    return True


def freeze_heap() -> None:
    """Call it once the model has loaded."""
    gc.collect()
    gc.freeze()  # or a full collection would stall every stream to walk start-up's objects
    # Reading a large vocabulary frees tens of megabytes, which malloc would keep.
    with suppress(AttributeError):  # only glibc has the call
        ctypes.CDLL(None).malloc_trim(0)
