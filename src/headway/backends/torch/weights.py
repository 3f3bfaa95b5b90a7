"""A checkpoint's tensors on the device, laid out as the kernels read them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headway.backends.torch.blocks import attention_of, dense_of
from headway.backends.torch.device import TorchDevice
from headway.checkpoints.quantised import Quantised, Stored
from headway.checkpoints.weights import Weights
from headway.models.blocks.attention import Attention
from headway.models.blocks.feed_forward import Dense
from headway.models.spec import LayerSpec, ModelSpec

Tensors = dict[str, Tensor]
"""A block's weights, by the names in its `tensors`. Matrices have the model's type, and vectors
are float32."""


@dataclass(frozen=True)
class DeviceLayer:
    """Each branch has its own norms, such as "before.weight". See `_fuse` for the other names."""

    spec: LayerSpec
    mixer: Tensors
    ffn: Tensors


@dataclass(frozen=True)
class DeviceModel:
    """A spec and its weights. The parts that the spec lacks are empty."""

    spec: ModelSpec
    dtype: torch.dtype
    embedding: Tensors
    layers: tuple[DeviceLayer, ...]
    final_norm: Tensors
    head: Tensors

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


def load_model(
    spec: ModelSpec, weights: Weights, device: TorchDevice, dtype: torch.dtype | None = None
) -> DeviceModel:
    """Matrices keep the checkpoint's type, unless `dtype` is given or the device lacks it."""
    dtype = dtype or getattr(torch, np.dtype(weights.dtype).name)
    if dtype == torch.bfloat16 and not device.has_bfloat16:
        dtype = torch.float32

    def upload(arrays: Mapping[str, Stored], prefix: str = "") -> Tensors:
        return {
            name.removeprefix(prefix): _upload(array, dtype, device)
            for name, array in arrays.items()
            if name.startswith(prefix)
        }

    def load_layer(index: int, layer: LayerSpec) -> DeviceLayer:
        arrays = weights.layer(index)
        mixer = _fuse(attention_of(layer), upload(arrays, "mixer."))
        return DeviceLayer(layer, mixer, _fuse(dense_of(layer), upload(arrays, "ffn.")))

    embedding = upload(weights.embedding()) if spec.embedding else {}
    layers = tuple(load_layer(index, layer) for index, layer in enumerate(spec.layers))
    final_norm = upload(weights.final_norm()) if spec.final_norm else {}
    head = {}
    if spec.head:
        own = weights.head()
        head["weight"] = embedding["tokens.weight"] if own is None else _upload(own, dtype, device)
    return DeviceModel(spec, dtype, embedding, layers, final_norm, head)


def _upload(stored: Stored, dtype: torch.dtype, device: TorchDevice) -> Tensor:
    array = stored.floats() if isinstance(stored, Quantised) else stored
    # As bytes, because torch does not know NumPy's bfloat16.
    data = torch.tensor(array.view(np.uint8), device=device.torch_device)
    tensor = data.view(getattr(torch, array.dtype.name))
    return tensor.to(dtype) if tensor.ndim == 2 else tensor


def _fuse(block: Attention | Dense, tensors: Tensors) -> Tensors:
    """Joins the tensors that one kernel reads together."""
    match block:
        case Attention():
            tensors["qkv.weight"] = torch.cat([tensors.pop(f"{x}.weight") for x in "qkv"])
            if block.qkv_bias:
                tensors["qkv.bias"] = torch.cat([tensors.pop(f"{x}.bias") for x in "qkv"])
            if block.qk_norm:
                gains = [tensors.pop(f"{x}_norm.weight") for x in "qk"]
                tensors["qk_norm.weight"] = torch.stack(gains)
            # Without rope, the kernel rotates by zero.
            angles = block.rope.frequencies if block.rope else [0.0] * (block.head_dim // 2)
            tensors["rope"] = tensors["o.weight"].new_tensor(angles, dtype=torch.float32)
        case Dense(gated=True):
            # Rows alternate between gate and up, so that a program has both halves of each output.
            for kind in ("weight", "bias") if block.bias else ("weight",):
                pair = [tensors.pop(f"{x}.{kind}") for x in ("gate", "up")]
                tensors[f"gate_up.{kind}"] = torch.stack(pair, dim=1).flatten(0, 1)
    return tensors
