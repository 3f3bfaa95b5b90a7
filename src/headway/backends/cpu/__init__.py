"""The CPU backend: NumPy and the C kernels in `csrc/`."""

from headway.backends.cpu.backend import CpuBackend
from headway.backends.cpu.encoder import CpuEncoder

__all__ = ["CpuBackend", "CpuEncoder"]
