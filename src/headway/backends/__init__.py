"""Backends run a model's layers: `cpu` on the C kernels, `torch` on a GPU, and `transformers` for
the architectures that those two lack."""
