"""The model's layers as a sequence of kernel launches, over activations allocated once."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from headway.backends.torch.device import TorchDevice
from headway.backends.torch.inputs import Bucket
from headway.backends.torch.kernels.attention import attend, scratch_size
from headway.backends.torch.kernels.linear import count_k_splits, linear
from headway.backends.torch.kernels.residual import add_and_norm, embed
from headway.backends.torch.kernels.rope import rotate_and_store
from headway.backends.torch.kernels.step import StepTensors
from headway.backends.torch.weights import Layer, Weights
from headway.checkpoints.architecture import ModelConfig

_ALL = slice(None)


class TritonDecoder:
    def __init__(
        self, config: ModelConfig, weights: Weights, buckets: Sequence[Bucket], device: TorchDevice
    ) -> None:
        self._config = config
        self._weights = weights
        self._device = device

        def floats(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=torch.float32, device=device.torch_device)

        rows, layer, like = buckets[-1].rows, weights.layers[0], weights.layers[0].qkv.new_empty
        self.residual = floats(rows, config.hidden_size)
        self._normed = like(rows, config.hidden_size)
        self._queries = like(rows, config.num_heads, config.head_dim)
        self._attended = like(rows, config.num_heads, config.head_dim)
        self._gated = like(1, rows, config.intermediate_size)
        self._splits = floats(max(scratch_size(b.rows, b.attention, config) for b in buckets))
        self._parts = floats(
            max(
                count_k_splits(bucket.rows, weight, device) * bucket.rows * len(weight)
                for bucket in buckets
                for weight in (layer.qkv, layer.o, layer.down)
            )
        )

    def run_layers(
        self, step: StepTensors, bucket: Bucket, cache: Tensor, span: slice = _ALL
    ) -> None:
        """Fills the step's KV slots, and keeps each row's last hidden state for `run_head`.

        With no embedding, the input is `residual`. With no head, that is the output. With neither,
        a `span` of the layers can run alone, and `cache` is then that of only those.
        """
        layers, final_norm = self._weights.layers[span], self._weights.final_norm
        gains = [layer.attention_norm for layer in layers]
        # With no head, nothing reads the last norm. A kernel that only added might round otherwise.
        gains.append(gains[0] if final_norm is None else final_norm)
        self._start(gains[0], step)
        for layer, layer_cache, next_gain in zip(layers, cache, gains[1:], strict=True):
            update = self._attention(layer, layer_cache, step, bucket)
            self._add_and_norm(update, layer.post_attention_norm, layer.mlp_norm, step)
            self._add_and_norm(self._mlp(layer, step), layer.post_mlp_norm, next_gain, step)

    def run_head(self, logits: Tensor, rows: Tensor, num_rows: Tensor) -> None:
        """Writes the logits of the first `num_rows[0]` of `rows`."""
        assert self._weights.head is not None
        linear(
            logits[None], self._normed, self._weights.head, num_rows, self._device, row_indices=rows
        )

    def _start(self, gain: Tensor, step: StepTensors) -> None:
        config, device = self._config, self._device
        if self._weights.embedding is None:
            # Kernels read the step before they wait, so the first must not overlap its upload.
            device = replace(device, has_pdl=False)
        else:
            embed(self.residual, self._weights.embedding, config.embedding_scale, step)
        add_and_norm(self._normed, self.residual, None, None, gain, config.norm_eps, step, device)

    def _attention(self, layer: Layer, cache: Tensor, step: StepTensors, bucket: Bucket) -> Tensor:
        qkv = self._project(self._normed, layer.qkv, step)
        rotate_and_store(
            self._queries,
            cache,
            qkv,
            layer.qkv_bias,
            layer.qk_norms,
            layer.rope_frequencies,
            self._config.norm_eps,
            step,
            self._device,
        )
        attend(
            self._attended,
            self._splits,
            self._queries,
            cache,
            self._config.attention_scale,
            layer.window,
            bucket.attention,
            step,
            self._device,
        )
        return self._project(self._attended, layer.o, step)

    def _mlp(self, layer: Layer, step: StepTensors) -> Tensor:
        gated, kind = self._gated[:, : step.max_rows], self._config.activation
        linear(gated, self._normed, layer.gate_up, step.num_rows, self._device, activation=kind)
        return self._project(gated, layer.down, step)

    def _project(self, x: Tensor, weight: Tensor, step: StepTensors) -> Tensor:
        """The product in parts. The next call overwrites it."""
        shape = torch.Size(
            [count_k_splits(step.max_rows, weight, self._device), step.max_rows, len(weight)]
        )
        out = self._parts[: shape.numel()].view(shape)
        linear(out, x, weight, step.num_rows, self._device)
        return out

    def _add_and_norm(
        self, update: Tensor, update_gain: Tensor | None, gain: Tensor, step: StepTensors
    ) -> None:
        eps = self._config.norm_eps
        add_and_norm(
            self._normed, self.residual, update, update_gain, gain, eps, step, self._device
        )
