"""The CPU backend: NumPy and the C kernels in `csrc/`."""

from headway.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
