"""A checkpoint's tensors on the device, laid out as the kernels read them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headway.backends.torch.device import TorchDevice
from headway.checkpoints import Weights as Source
from headway.checkpoints.architecture import LayerConfig, LayerWeights, ModelConfig, Vector
from headway.checkpoints.quantised import Quantised, Stored


@dataclass(frozen=True)
class Layer:
    """Like `LayerWeights`. Matrices have the model's type, and vectors are float32."""

    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    qk_norms: Tensor | None  # (2, head_dim)
    rope_frequencies: Tensor
    window: int | None
    o: Tensor
    post_attention_norm: Tensor | None
    mlp_norm: Tensor
    gate_up: Tensor
    """The rows of the two in turn, so that a program has both halves of each output."""
    down: Tensor
    post_mlp_norm: Tensor | None


@dataclass(frozen=True)
class Weights:
    """A part of a model has None for what lies before or after its layers."""

    embedding: Tensor | None
    layers: tuple[Layer, ...]
    final_norm: Tensor | None
    head: Tensor | None

    @property
    def dtype(self) -> torch.dtype:
        return self.layers[0].qkv.dtype


def load_weights(config: ModelConfig, source: Source, device: TorchDevice) -> Weights:
    dtype: torch.dtype = getattr(torch, np.dtype(source.dtype).name)
    if dtype == torch.bfloat16 and not device.has_bfloat16:
        dtype = torch.float32
    loader = _Loader(dtype, device.torch_device)
    embedding = loader.matrix(source.embedding()) if source.has_embedding else None
    layers = tuple(loader.layer(source.layer(i), c) for i, c in enumerate(config.layers))
    if not source.has_head:
        return Weights(embedding, layers, final_norm=None, head=None)
    head = source.head()
    return Weights(
        embedding,
        layers,
        loader.vector(source.final_norm()),
        embedding if head is None else loader.matrix(head),
    )


@dataclass(frozen=True)
class _Loader:
    dtype: torch.dtype
    torch_device: torch.device

    def layer(self, weights: LayerWeights, config: LayerConfig) -> Layer:
        qk_norms = None
        if weights.q_norm is not None and weights.k_norm is not None:
            qk_norms = np.stack([weights.q_norm, weights.k_norm])
        gate_up = torch.stack([self.matrix(weights.gate), self.matrix(weights.up)], dim=1)
        return Layer(
            attention_norm=self.vector(weights.attention_norm),
            qkv=torch.cat(list(map(self.matrix, weights.qkv))),
            qkv_bias=self.optional(weights.qkv_bias),
            qk_norms=self.optional(qk_norms),
            rope_frequencies=self.vector(np.array(config.rope_frequencies, np.float32)),
            window=config.window,
            o=self.matrix(weights.o),
            post_attention_norm=self.optional(weights.post_attention_norm),
            mlp_norm=self.vector(weights.mlp_norm),
            gate_up=gate_up.flatten(0, 1),
            down=self.matrix(weights.down),
            post_mlp_norm=self.optional(weights.post_mlp_norm),
        )

    def matrix(self, stored: Stored) -> Tensor:
        array = stored.floats() if isinstance(stored, Quantised) else stored
        # As bytes, because torch does not know NumPy's bfloat16.
        data = torch.tensor(array.view(np.uint8), device=self.torch_device)
        return data.view(getattr(torch, array.dtype.name)).to(self.dtype)

    def vector(self, array: Vector) -> Tensor:
        return torch.tensor(array, device=self.torch_device)

    def optional(self, array: Vector | None) -> Tensor | None:
        return None if array is None else self.vector(array)
