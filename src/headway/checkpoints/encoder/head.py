"""What turns an encoder's last hidden states into one vector or score for each sequence.

An embedder's head is described by sentence-transformers' modules.json.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from headway.checkpoints.quantised import Vector, floats
from headway.checkpoints.safetensors import read_header, require_tensor
from headway.checkpoints.source import Source, read_json, read_object
from headway.checkpoints.weights import Tensors
from headway.exceptions import CheckpointError
from headway.models.parsing import ConfigModel, Size, parse, refuse_options, unsupported

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

_POOLING_FLAGS: dict[str, Pooling] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""How older files name the modes, in the order in which their results are joined."""

_NEUTRAL_VALUES = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
    "use_residual": False,
}


@dataclass(frozen=True)
class Projection:
    weight: Vector  # (outputs, inputs)
    bias: Vector
    tanh: bool


@dataclass(frozen=True)
class Normalize:
    """Scales a vector to a length of 1."""


@dataclass(frozen=True)
class PoolingHead:
    """From a sequence's last hidden states to its vector. A reranker's has one value, the logit."""

    poolings: tuple[Pooling, ...]
    """Their results are concatenated, and then go through `steps`."""
    steps: tuple[Projection | Normalize, ...]
    dimensions: int

    @property
    def normalizes(self) -> bool:
        return bool(self.steps) and isinstance(self.steps[-1], Normalize)


class ModuleEntry(ConfigModel):
    type: str
    path: str = Field(pattern=r"^(\w[\w.-]*)?$")  # cannot lead out of the checkpoint

    @property
    def name(self) -> str:
        """Without its package for the library's own classes, which move between releases."""
        is_standard = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_standard else self.type

    def file(self, name: str) -> str:
        return f"{self.path}/{name}" if self.path else name


class _Modules(ConfigModel):
    modules: list[ModuleEntry]


class _PoolingConfig(ConfigModel):
    pooling_mode: Pooling | Annotated[list[Pooling], Field(min_length=1)] | None = None


class _DenseConfig(ConfigModel):
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"


def classifier_head(tensors: Tensors) -> PoolingHead:
    dense = Projection(floats(tensors["dense.weight"]), tensors["dense.bias"], tanh=True)
    out = Projection(floats(tensors["out.weight"]), tensors["out.bias"], tanh=False)
    return PoolingHead(("cls",), (dense, out), dimensions=1)


def read_modules(source: Source) -> list[ModuleEntry]:
    """The modules that follow the transformer."""
    if (path := source.find("modules.json")) is None:
        return []
    modules = parse(_Modules, {"modules": read_json(path)}, "modules.json").modules
    if not modules or modules[0].name != "Transformer" or modules[0].path:
        raise unsupported(
            "a modules.json that does not begin with the folder's own Transformer",
            "choose another model",
        )
    return modules[1:]


def read_head(
    source: Source, modules: list[ModuleEntry], width: int, *, has_prompts: bool
) -> PoolingHead:
    """An embedder's head. A plain transformer is mean-pooled, as sentence-transformers does it."""
    if not modules:
        return PoolingHead(("mean",), (), width)
    if modules[0].name != "Pooling":
        raise unsupported_module(modules[0])
    poolings = _read_poolings(source, modules[0], has_prompts=has_prompts)
    width *= len(poolings)
    steps: list[Projection | Normalize] = []
    for module in modules[1:]:
        if module.name == "Normalize":
            steps.append(Normalize())
        elif module.name == "Dense":
            steps.append(dense := _read_dense(source, module, width))
            width = len(dense.bias)
        else:
            raise unsupported_module(module)
    return PoolingHead(poolings, tuple(steps), width)


def unsupported_module(module: ModuleEntry) -> CheckpointError:
    return unsupported(
        f"the module {module.name!r:.80} at its place in modules.json",
        "choose an embedder with Pooling and then only Dense and Normalize, or a plain "
        "cross-encoder",
    )


def _read_poolings(
    source: Source, module: ModuleEntry, *, has_prompts: bool
) -> tuple[Pooling, ...]:
    fields = read_object(source.require(module.file("config.json")))
    if has_prompts:
        refuse_options(fields, {"include_prompt": True})
    modes = parse(_PoolingConfig, fields, module.file("config.json")).pooling_mode
    if modes is None:
        modes = [mode for flag, mode in _POOLING_FLAGS.items() if fields.get(flag)] or "mean"
    return tuple(modes) if isinstance(modes, list) else (modes,)


def _read_dense(source: Source, module: ModuleEntry, inputs: int) -> Projection:
    fields = read_object(source.require(module.file("config.json")))
    refuse_options(fields, _NEUTRAL_VALUES)
    config = parse(_DenseConfig, fields, module.file("config.json"))
    activation = config.activation_function.rpartition(".")[2]
    if activation not in ("Tanh", "Identity"):
        raise unsupported(
            f"the activation {config.activation_function!r:.80} of a Dense module",
            "choose a model with Tanh or Identity",
        )
    stored = read_header(source.require(module.file("model.safetensors")))
    weight = require_tensor(stored, "linear.weight", (config.out_features, inputs)).read_floats()
    bias = np.zeros(config.out_features, np.float32)
    if config.bias:
        bias = require_tensor(stored, "linear.bias", bias.shape).read_floats()
    return Projection(weight, bias, tanh=activation == "Tanh")
