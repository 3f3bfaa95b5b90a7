"""Runs hand-made layers on the kernels, to compare them with their definitions in NumPy."""

from types import SimpleNamespace

import numpy as np

from headway.backends.cpu.model import CpuModel
from headway.models.spec import ModelSpec


def random_tensors(block, width, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: np.float32(rng.normal(0, shape[-1] ** -0.5 if shape[1:] else 1, shape))
        for name, shape in block.tensors(width).items()
    }


def open_layers(layers, tensors, caches, *, width, rows, **options):
    """A stage without an embedding or a head. `tensors` and `caches` have each layer's."""
    spec = ModelSpec(vocab_size=1, hidden_size=width, max_len=rows, embedding=None, layers=layers)
    weights = SimpleNamespace(layer=tensors.__getitem__)
    return CpuModel(spec, weights, caches, max_rows=rows, max_context=rows, **options)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def rms_normed(x, eps):
    return x / np.sqrt(np.square(x, dtype=np.float64).mean(-1, keepdims=True) + eps)
