"""The dense blocks in torch's own operations.

The Triton kernels are checked against this code. It also runs BERT, and any encoder on a device
where the kernels fail. It takes whole sequences, one after another, and keeps no KV cache.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headway.backends.encoding import positions
from headway.backends.interface import Indices
from headway.backends.torch.blocks import attention_of, dense_of, final_norm_of
from headway.backends.torch.weights import DeviceLayer, DeviceModel, Tensors
from headway.models.blocks.attention import Attention, SlidingAttention
from headway.models.blocks.basic import Activation, LayerNorm, Norm, RMSNorm
from headway.models.blocks.feed_forward import Dense

Attend = Callable[[Attention, Tensors, Tensor], Tensor]
"""Maps a batch's stacked queries, keys and values to the outputs of its heads."""

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
_ROWS_AT_ONCE = 2048
"""Bounds temporary memory: the rows of a matrix that are converted, and of an attention mask."""


@dataclass
class PlainModel:
    """Multiplies matrices in `dtype`. Their outputs, the residual stream and norms are float32."""

    model: DeviceModel
    dtype: torch.dtype

    def embed(self, tokens: Indices, segments: Indices, lengths: Indices) -> Tensor:
        block, tensors = self.model.spec.embedding, self.model.embedding
        assert block
        rows = {"tokens": tokens}
        if block.positions:
            rows["positions"] = positions(tokens, lengths, block.padding_token).astype(np.int32)
        if block.segments:
            rows["segments"] = segments
        ids = torch.tensor(np.stack([*rows.values()]), device=tensors["tokens.weight"].device)
        first, *others = (tensors[f"{name}.weight"][i] for name, i in zip(rows, ids, strict=True))
        return _norm(block.norm, tensors, "norm.", sum(others, first.float() * block.scale))

    def run_layer(self, layer: DeviceLayer, attend: Attend, x: Tensor) -> Tensor:
        spec = layer.spec
        for tensors, branch in (
            (layer.mixer, partial(self._attention, attention_of(spec), attend)),
            (layer.ffn, partial(self._dense, dense_of(spec))),
        ):
            update = branch(tensors, _norm(spec.before, tensors, "before.", x))
            x = x.add(_norm(spec.after, tensors, "after.", update), alpha=spec.residual_scale)
            x = _norm(spec.after_sum, tensors, "after_sum.", x)
        return x

    def final_norm(self, x: Tensor) -> Tensor:
        return _norm(final_norm_of(self.model.spec), self.model.final_norm, "", x)

    def logits(self, x: Tensor) -> Tensor:
        assert self.model.spec.head
        return self.linear(self.model.head, "", self.final_norm(x)) * self.model.spec.head.scale

    def linear(self, tensors: Tensors, prefix: str, x: Tensor) -> Tensor:
        x, parts = x.to(self.dtype), torch.split(tensors[f"{prefix}weight"], _ROWS_AT_ONCE)
        y = torch.cat([functional.linear(x, part.to(self.dtype)) for part in parts], 1).float()
        return y + tensors[f"{prefix}bias"] if f"{prefix}bias" in tensors else y

    def attend(self, lengths: list[int], block: Attention, tensors: Tensors, qkv: Tensor) -> Tensor:
        """Once given the lengths of a batch's sequences, this is an `Attend`."""
        sequences = torch.split(qkv, lengths)
        return torch.cat([self._attend_one(block, tensors, rows) for rows in sequences])

    def _attention(self, block: Attention, attend: Attend, tensors: Tensors, x: Tensor) -> Tensor:
        return self.linear(tensors, "o.", attend(block, tensors, self.linear(tensors, "qkv.", x)))

    def _dense(self, block: Dense, tensors: Tensors, x: Tensor) -> Tensor:
        assert isinstance(block.activation, str)
        activate = _ACTIVATIONS[block.activation]
        if not block.gated:
            return self.linear(tensors, "down.", activate(self.linear(tensors, "up.", x)))
        both = self.linear(tensors, "gate_up.", x)
        return self.linear(tensors, "down.", activate(both[:, 0::2]) * both[:, 1::2])

    def _attend_one(self, block: Attention, tensors: Tensors, qkv: Tensor) -> Tensor:
        heads = qkv.view(len(qkv), -1, block.head_dim).transpose(0, 1)[None]
        q, k, v = torch.split(heads, [block.heads, block.kv_heads, block.kv_heads], 1)
        if block.qk_norm:
            normalise = partial(functional.rms_norm, eps=block.qk_norm.eps)
            q, k = map(normalise, (q, k), [[block.head_dim]] * 2, tensors["qk_norm.weight"])
        if block.rope:
            angles = torch.arange(len(qkv), device=qkv.device)[:, None] * tensors["rope"]
            q, k = _rotate(q, angles), _rotate(k, angles)
        q, k, v = (part.to(self.dtype) for part in (q, k, v))
        if (group := block.heads // block.kv_heads) > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        return _scaled_dot_product(block, q, k, v)[0].transpose(0, 1).flatten(1)


class HalfPrecisionModel(PlainModel):
    """Keeps a product's output in float16 and fuses its bias, which makes far fewer launches.

    BERT runs this way. It converts the biases of `model`'s matrices in place.
    """

    def __init__(self, model: DeviceModel) -> None:
        super().__init__(model, torch.float16)
        for tensors in (branch for layer in model.layers for branch in (layer.mixer, layer.ffn)):
            for prefix in [name.removesuffix("bias") for name in tensors if name.endswith("bias")]:
                if tensors[f"{prefix}weight"].ndim == 2:
                    tensors[f"{prefix}bias"] = tensors[f"{prefix}bias"].half()

    def linear(self, tensors: Tensors, prefix: str, x: Tensor) -> Tensor:
        return functional.linear(x.half(), tensors[f"{prefix}weight"], tensors.get(f"{prefix}bias"))


def _norm(norm: Norm | None, tensors: Tensors, prefix: str, x: Tensor) -> Tensor:
    match norm:
        case None:
            return x
        case RMSNorm(eps):
            return functional.rms_norm(x, x.shape[1:], tensors[f"{prefix}weight"], eps)
        case LayerNorm(eps):
            weight, bias = tensors[f"{prefix}weight"], tensors[f"{prefix}bias"]
            return functional.layer_norm(x, x.shape[1:], weight, bias, eps)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    (low, high), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _scaled_dot_product(block: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All are (1, heads, rows, head_dim)."""
    attend = partial(functional.scaled_dot_product_attention, scale=block.scale)
    if not block.causal:
        return attend(q, k, v)
    keys, outputs = torch.arange(q.shape[2], device=q.device), []
    window = block.window if isinstance(block, SlidingAttention) else len(keys)
    for rows in torch.split(keys, _ROWS_AT_ONCE):
        distance = rows[:, None] - keys
        outputs.append(attend(q[:, :, rows], k, v, (distance >= 0) & (distance < window)))
    return torch.cat(outputs, 2)
