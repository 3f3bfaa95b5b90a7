"""Carries the residual stream to and from the backends that hold a model's other layers."""

import torch
from torch import Tensor

from headway.backends.interface import Activations
from headway.backends.torch.device import Device


class Boundary:
    """The copies are outside the step's graph, where each could have only one length."""

    def __init__(self, residual: Tensor, device: Device) -> None:
        self._residual = residual
        self._device = device
        self._host = torch.empty(residual.shape, dtype=residual.dtype, pin_memory=device.is_gpu)
        self._values: Activations = self._host.numpy()

    def write(self, hidden: Activations) -> None:
        rows = len(hidden)
        self._values[:rows] = hidden[:, : self._values.shape[1]]
        self._residual[:rows].copy_(self._host[:rows], non_blocking=True)

    def read(self, rows: int) -> Activations:
        """Waits for the step. The array is the caller's to keep."""
        self._host[:rows].copy_(self._residual[:rows], non_blocking=True)
        self._device.synchronize()
        return self._values[:rows].copy()
