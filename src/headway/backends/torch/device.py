"""A GPU: opening it, the facts about it that the kernels depend on, and CUDA graphs."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

from headway.exceptions import EngineError, OutOfMemoryError

_AMPERE = (8, 0)
_HOPPER = (9, 0)


@dataclass(frozen=True)
class TorchDevice:
    torch_device: torch.device
    name: str
    num_sms: int
    shared_memory: int
    """The most bytes of shared memory that one program may use."""
    has_pdl: bool
    """Whether a kernel can start before the one ahead of it ends. See `kernels.pdl`."""
    has_bfloat16: bool = True

    @property
    def is_gpu(self) -> bool:
        return self.torch_device.type == "cuda"

    def free_memory(self) -> int:
        if not self.is_gpu:
            return int(psutil.virtual_memory().available)
        # The driver counts torch's cached blocks as used, even those of an earlier model.
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.torch_device)[0]

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.current_stream(self.torch_device).synchronize()

    def current(self) -> torch.cuda.device:
        """Triton launches on the current device, which is a setting of each thread."""
        return torch.cuda.device(self.torch_device.index if self.is_gpu else -1)

    @contextmanager
    def loading(self, name: object, what: str, advice: str) -> Iterator[None]:
        """Makes the device current, and explains it if `what` does not fit."""
        free = self.free_memory()
        try:
            with self.current():
                yield
        except torch.OutOfMemoryError:
            raise OutOfMemoryError(
                f"{name} has {free / 2**30:.1f} GiB free, too little for {what} and its work "
                f"space; {advice}"
            ) from None


_INTERPRETER = TorchDevice(
    torch.device("cpu"),
    "Triton's interpreter",
    num_sms=1,
    shared_memory=2**18,
    has_pdl=False,
    has_bfloat16=False,
)


def open_device(name: str) -> TorchDevice:
    """Takes "cuda", "cuda:N", or "cpu", which works only in Triton's interpreter."""
    if name == "cpu":
        return _INTERPRETER
    match = re.fullmatch(r"cuda(?::([0-9]{1,6}))?", name)
    if match is None:
        raise EngineError(f'device must be "cpu", "cuda" or "cuda:N"; got {name!r}')
    if torch.version.cuda is None:
        raise EngineError(
            f"device {name} needs a CUDA build of torch, and {torch.__version__} is not one; "
            "install one, or use the device cpu"
        )
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count or not torch.cuda.is_available():
        raise EngineError(
            f"device {name} is not available: torch sees {count} GPUs; check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or use the device cpu"
        )
    gpu = torch.cuda.get_device_properties(index)
    capability = (gpu.major, gpu.minor)
    if capability < _AMPERE:
        raise EngineError(
            f"device {name} ({gpu.name}) has compute capability {gpu.major}.{gpu.minor}, and the "
            "kernels need 8.0 or later; use the device cpu"
        )
    return TorchDevice(
        torch.device("cuda", index),
        gpu.name,
        gpu.multi_processor_count,
        gpu.shared_memory_per_block_optin,  # type: ignore[attr-defined]  # torch's stub lacks it
        has_pdl=capability >= _HOPPER,
    )


def capture_graph(launch: Callable[[], None], device: TorchDevice) -> Callable[[], None]:
    """Returns a function that does what `launch` does. Off a GPU, that is `launch` itself.

    `launch` must allocate nothing. It is run once first, which compiles its kernels.
    """
    if not device.is_gpu:
        return launch
    launch()
    device.synchronize()
    graph = torch.cuda.CUDAGraph()
    # Not torch.cuda.graph(), which collects all of Python's garbage each time.
    with torch.cuda.stream(torch.cuda.Stream(device.torch_device)):  # type: ignore[no-untyped-call]
        # Another model in this process may be using the device from its own thread.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launch()
        finally:
            graph.capture_end()
    return graph.replay
