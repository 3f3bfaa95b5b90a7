"""A causal model's layers as a sequence of kernel launches, over activations allocated once."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from headway.backends.torch.blocks import attention_of, dense_of, final_norm_of
from headway.backends.torch.device import TorchDevice
from headway.backends.torch.inputs import Bucket
from headway.backends.torch.kernels.attention import attend, scratch_size
from headway.backends.torch.kernels.linear import count_k_splits, linear
from headway.backends.torch.kernels.residual import NormWeights, add_and_norm, embed
from headway.backends.torch.kernels.rope import rotate_and_store
from headway.backends.torch.kernels.step import StepTensors
from headway.backends.torch.weights import DeviceModel, Tensors
from headway.models.blocks.attention import Attention
from headway.models.blocks.basic import Norm, RMSNorm
from headway.models.blocks.feed_forward import Dense
from headway.models.spec import LayerSpec

_ALL = slice(None)


class TritonDecoder:
    """Walks a spec and launches its kernels. It allocates nothing then, so a CUDA graph can
    capture it. The layers share scratch buffers, each sized for the layer that needs the most.
    """

    def __init__(self, model: DeviceModel, buckets: Sequence[Bucket], device: TorchDevice) -> None:
        self._model = model
        self._device = device

        def empty(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device.torch_device)

        spec, rows = model.spec, buckets[-1].rows
        mixers = {attention_of(layer) for layer in spec.layers}
        query_width = max(mixer.heads * mixer.head_dim for mixer in mixers)
        ffn_width = max(dense_of(layer).intermediate_size for layer in spec.layers)
        partials = (scratch_size(b.rows, mixer, device) for b in buckets for mixer in mixers)
        products = (
            math.prod(self._product_shape(bucket.rows, weight))
            for bucket in buckets
            for layer in model.layers
            for name, weight in (layer.mixer | layer.ffn).items()
            if name in ("qkv.weight", "o.weight", "down.weight")
        )
        self.residual = empty(torch.float32, rows, spec.hidden_size)
        self._normed = empty(model.dtype, rows, spec.hidden_size)
        self._queries = empty(model.dtype, rows * query_width)
        self._attended = empty(model.dtype, rows * query_width)
        self._gated = empty(model.dtype, rows * ffn_width)
        self._attention_partials = empty(torch.float32, max(partials))
        self._products = empty(torch.float32, max(products))

    def run_layers(
        self, step: StepTensors, bucket: Bucket, caches: Sequence[Tensor], span: slice = _ALL
    ) -> None:
        """Writes the step's keys and values, and keeps each row's hidden state for `run_head`.

        A model with no embedding reads its input from `residual`, and one with no head leaves its
        output there. If it has neither, a `span` of its layers can run alone.
        """
        model, layers = self._model, self._model.layers[span]
        # One kernel adds a branch's output and applies the next branch's norm.
        norms = [_norm(layer.spec.before, layer.mixer, "before.") for layer in layers]
        # With no head, nothing reads the last norm. A kernel that only added might round otherwise.
        norms.append(_norm(final_norm_of(model.spec), model.final_norm) if model.head else norms[0])
        self._start(norms[0], step)
        for layer, cache, next_norm in zip(layers, caches[span], norms[1:], strict=True):
            spec = layer.spec
            update = self._attention(attention_of(spec), layer.mixer, cache, step, bucket)
            self._add(spec, layer.mixer, update, _norm(spec.before, layer.ffn, "before."), step)
            update = self._dense(dense_of(spec), layer.ffn, step)
            self._add(spec, layer.ffn, update, next_norm, step)

    def run_head(self, logits: Tensor, rows: Tensor, num_rows: Tensor) -> None:
        """Writes the logits of the first `num_rows[0]` of `rows`."""
        head, weight, device = self._model.spec.head, self._model.head["weight"], self._device
        assert head
        out = logits[None]
        linear(out, self._normed, weight, num_rows, device, row_indices=rows, scale=head.scale)

    def _start(self, norm: NormWeights, step: StepTensors) -> None:
        device = self._device
        if embedding := self._model.spec.embedding:
            embed(self.residual, self._model.embedding["tokens.weight"], embedding.scale, step)
        else:
            # Kernels read the step before they wait, so the first must not overlap its upload.
            device = replace(device, has_pdl=False)
        add_and_norm(self._normed, self.residual, None, None, 1.0, norm, step, device)

    def _attention(
        self, block: Attention, tensors: Tensors, cache: Tensor, step: StepTensors, bucket: Bucket
    ) -> Tensor:
        shape, device = (step.max_rows, block.heads, block.head_dim), self._device
        queries, attended = _view(self._queries, *shape), _view(self._attended, *shape)
        qkv = self._project(self._normed, tensors["qkv.weight"], step)
        bias, gains = tensors.get("qkv.bias"), tensors.get("qk_norm.weight")
        rotate_and_store(queries, cache, qkv, bias, gains, tensors["rope"], block, step, device)
        scratch = self._attention_partials
        attend(attended, scratch, queries, cache, block, bucket.tile_rows, step, device)
        return self._project(attended, tensors["o.weight"], step)

    def _dense(self, block: Dense, tensors: Tensors, step: StepTensors) -> Tensor:
        gated = _view(self._gated, 1, step.max_rows, block.intermediate_size)
        weight, device = tensors["gate_up.weight"], self._device
        assert isinstance(block.activation, str)
        linear(gated, self._normed, weight, step.num_rows, device, activation=block.activation)
        return self._project(gated, tensors["down.weight"], step)

    def _add(
        self, spec: LayerSpec, branch: Tensors, splits: Tensor, norm: NormWeights, step: StepTensors
    ) -> None:
        after = _norm(spec.after, branch, "after.") if spec.after else None
        scale = spec.residual_scale
        add_and_norm(self._normed, self.residual, splits, after, scale, norm, step, self._device)

    def _project(self, x: Tensor, weight: Tensor, step: StepTensors) -> Tensor:
        """Returns the product's split-K partial sums, which the next call overwrites."""
        out = _view(self._products, *self._product_shape(step.max_rows, weight))
        linear(out, x, weight, step.num_rows, self._device)
        return out

    def _product_shape(self, rows: int, weight: Tensor) -> tuple[int, int, int]:
        return count_k_splits(rows, weight, self._device), rows, len(weight)


def _norm(norm: Norm | None, tensors: Tensors, prefix: str = "") -> NormWeights:
    assert isinstance(norm, RMSNorm)
    return NormWeights(tensors[f"{prefix}weight"], norm.eps)


def _view(buffer: Tensor, *shape: int) -> Tensor:
    return buffer[: math.prod(shape)].view(shape)
