"""Any causal model that transformers has, on a CPU or a GPU, under Headway's own scheduler."""

from headway.backends.transformers.backend import TransformersBackend

__all__ = ["TransformersBackend"]
