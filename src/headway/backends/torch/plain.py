"""What the kernels compute, in torch's own operations. It is slower, and needs no compiler."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from headway.backends.torch.weights import Layer
from headway.checkpoints.architecture import ModelConfig

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
_ROWS_AT_ONCE = 2048
"""Of a matrix that is converted, and of the queries that a mask is made for."""


def attend_each(qkv: Tensor, lengths: list[int], heads: int) -> Tensor:
    """An encoder's attention, within each sequence. `qkv` is (rows, 3 * width)."""
    mixed = []
    for rows in torch.split(qkv, lengths):
        q, k, v = rows.view(len(rows), 3, 1, heads, -1).permute(1, 2, 3, 0, 4)
        mixed.append(functional.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1))
    return torch.cat(mixed)


@dataclass(frozen=True)
class PlainDecoder:
    """Takes whole sequences, one after another, and keeps no KV cache."""

    config: ModelConfig
    dtype: torch.dtype
    """Of the products. The residual stream and the norms are float32."""

    def run_layer(self, layer: Layer, x: Tensor, lengths: list[int]) -> Tensor:
        qkv = self.project(self.norm(x, layer.attention_norm), layer.qkv)
        if layer.qkv_bias is not None:
            qkv += layer.qkv_bias
        mixed = torch.cat([self._attend(layer, rows) for rows in torch.split(qkv, lengths)])
        x = x + self.norm(self.project(mixed, layer.o), layer.post_attention_norm)
        both = self.project(self.norm(x, layer.mlp_norm), layer.gate_up)
        gated = ACTIVATIONS[self.config.activation](both[:, 0::2]) * both[:, 1::2]
        return x + self.norm(self.project(gated, layer.down), layer.post_mlp_norm)

    def norm(self, x: Tensor, gain: Tensor | None) -> Tensor:
        return x if gain is None else functional.rms_norm(x, gain.shape, gain, self.config.norm_eps)

    def project(self, x: Tensor, weight: Tensor) -> Tensor:
        x, parts = x.to(self.dtype), torch.split(weight, _ROWS_AT_ONCE)
        return torch.cat([functional.linear(x, part.to(self.dtype)) for part in parts], 1).float()

    def _attend(self, layer: Layer, qkv: Tensor) -> Tensor:
        config, places = self.config, torch.arange(len(qkv), device=qkv.device)
        heads = qkv.view(len(qkv), -1, config.head_dim).transpose(0, 1)[None]
        q, k, v = torch.split(
            heads, [config.num_heads, config.num_kv_heads, config.num_kv_heads], 1
        )
        if layer.qk_norms is not None:
            q, k = map(self.norm, (q, k), layer.qk_norms)
        q, k = (_rotate(part, places[:, None] * layer.rope_frequencies) for part in (q, k))
        sharing = config.num_heads // config.num_kv_heads
        k, v = (part.to(self.dtype).repeat_interleave(sharing, 1) for part in (k, v))

        mixed = []
        for rows in torch.split(places, _ROWS_AT_ONCE):
            distance = rows[:, None] - places
            seen = (distance >= 0) & (distance < (layer.window or len(places)))
            mixed.append(
                functional.scaled_dot_product_attention(
                    q[:, :, rows].to(self.dtype), k, v, seen, scale=config.attention_scale
                )
            )
        return torch.cat(mixed, 2)[0].transpose(0, 1).flatten(1)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    (low, high), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
