"""Records a step's hundreds of launches as one CUDA graph."""

from collections.abc import Callable

import torch

from headway.backends.torch.device import Device


def record(launch: Callable[[], None], device: Device) -> Callable[[], None]:
    """Returns a function that does what `launch` does. Off a GPU, that is `launch` itself.

    `launch` must allocate nothing. It is run once first, which compiles its kernels.
    """
    if not device.is_gpu:
        return launch
    launch()
    device.synchronize()
    graph = torch.cuda.CUDAGraph()
    # Not torch.cuda.graph(), which collects all of Python's garbage each time.
    with torch.cuda.stream(torch.cuda.Stream(device.place)):  # type: ignore[no-untyped-call]
        # Another model in this process may be using the device from its own thread.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launch()
        finally:
            graph.capture_end()
    return graph.replay
