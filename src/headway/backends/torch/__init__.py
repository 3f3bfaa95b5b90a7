"""Models on an NVIDIA GPU: torch holds the memory, and Triton kernels do the work."""

from headway.backends.torch.backend import TorchBackend

__all__ = ["TorchBackend"]
