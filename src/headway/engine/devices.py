"""The `device` option, and what "auto" resolves to on this machine."""

import gc
import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from headway.exceptions import CheckpointError, EngineError, InvalidRequest

logger = logging.getLogger("headway.llm.devices")

T = TypeVar("T")

NEEDS_EXTRA = "needs the extra `torch`: in a clone, pip install '.[torch]'"
DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so.1"))
"""Signs of NVIDIA's driver, on Linux and under WSL. Asking torch would take seconds."""


def check_device(device: str) -> str:
    if not (isinstance(device, str) and re.fullmatch(r"auto|cpu|cuda(:\d+)?", device)):
        raise InvalidRequest(
            f"device must be auto, cpu, cuda, cuda:N or, when served, cpu:CORES; got {device!r}",
            "device",
        )
    if device.startswith("cuda") and not _has_extra():
        raise EngineError(f"device {device} {NEEDS_EXTRA}")
    return device


def choose_device(device: str, *, is_quantised: bool = False, kv_cache_dtype: str = "auto") -> str:
    """Turns "auto" into "cuda" or "cpu", and logs the reason if a GPU goes unused."""
    if check_device(device) != "auto":
        return device
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not any(path.exists() for path in DRIVER_FILES):
        return "cpu"
    if is_quantised:
        return _stay_on_cpu("weights stay quantised only there")
    if kv_cache_dtype != "auto":
        return _stay_on_cpu(f"the KV cache can be {kv_cache_dtype} only there")
    if not _has_extra():
        return _stay_on_cpu(f"the GPU {NEEDS_EXTRA}")
    try:
        from headway.backends.torch.device import open_device

        open_device("cuda")
    except (EngineError, ImportError, OSError, RuntimeError) as error:  # as a broken install does
        return _stay_on_cpu(error)
    return "cuda"


def place(
    create: Callable[[str], T], asked: str, *, is_quantised: bool, kv_cache_dtype: str = "auto"
) -> tuple[T, str]:
    """Creates a model, and returns it with its device. "auto" falls back to the CPU on failure."""
    device = choose_device(asked, is_quantised=is_quantised, kv_cache_dtype=kv_cache_dtype)
    if asked == "auto" and device != "cpu":
        try:
            return create(device), device
        except (CheckpointError, InvalidRequest):  # the CPU would fare no better
            raise
        except Exception as error:  # too little memory, or whatever the driver or compiler raises
            device = _stay_on_cpu(f"the GPU could not load the model ({error})")
        _release_gpu_memory()
    return create(device), device


def _release_gpu_memory() -> None:
    """Releases the memory of a failed load, which torch would withhold from other programs."""
    import torch

    gc.collect()
    with suppress(RuntimeError):  # the load may have left CUDA unusable
        torch.cuda.empty_cache()


def _stay_on_cpu(reason: object) -> str:
    logger.warning("Running on the CPU: %.400s.", " ".join(str(reason).split()))
    return "cpu"


def _has_extra() -> bool:
    return bool(find_spec("torch") and find_spec("triton"))
