"""How a matrix product is cut into programs."""

from dataclasses import dataclass

from torch import Tensor
from triton import cdiv, next_power_of_2

from headway.backends.torch.device import Device

_MAX_PARTS = 8


@dataclass(frozen=True)
class Tiling:
    """A program makes `rows` x `outputs` results, taking `inputs` columns at a time."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    """How many blocks of columns are on their way from memory at once."""
    prefetch: int = 0
    """How many columns of its weights a program fetches while it waits for its inputs."""


def choose_tiling(rows: int, weight: Tensor, device: Device) -> Tiling:
    size = weight.element_size()
    if rows <= 64:
        # Reading the weights is all the cost. Small programs leave room for the next kernel's.
        return Tiling(max(16, next_power_of_2(rows)), 64, 256 // size, 4, 3, prefetch=512)
    wide = cdiv(rows, 128) * cdiv(len(weight), 256) >= 0.9 * device.multiprocessors
    if wide and size == 2 and device.shared_memory >= 200_000:
        return Tiling(128, 256, 64, 8, 3)
    return Tiling(128, 128, 128 // size, 8, 3)


def count_parts(rows: int, weight: Tensor, device: Device) -> int:
    """How many programs share each sum, so that a small product still fills the device."""
    tiling = choose_tiling(rows, weight, device)
    outputs, inputs = weight.shape
    programs = cdiv(rows, tiling.rows) * cdiv(outputs, tiling.outputs)
    wanted = device.multiprocessors * (2 if rows <= 64 else 1)
    parts = 1
    while parts < _MAX_PARTS and 2 * parts * programs <= wanted:
        if inputs % (2 * parts * tiling.inputs):
            break
        parts *= 2
    return parts
