"""What every block is built from: norms, activations, and the shapes of its tensors."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

Shapes = dict[str, tuple[int, ...]]
"""Tensors by name. A ".weight" with two axes is a matrix, (outputs, inputs), and one with three is
a stack of matrices. Only those may be quantised: every other tensor is read as float32."""

Activation = Literal["silu", "gelu", "gelu_tanh"]


class TableShape(NamedTuple):
    """The shape of a table that is too large for memory. It stays in the checkpoint's files."""

    rows: int
    columns: int


class SensitiveShape(NamedTuple):
    """The shape of a small matrix that is never rounded to int8, because each of its outputs steers
    a whole expert, head or stream. Files often store it in a type of its own."""

    outputs: int
    inputs: int


class HasTensors(Protocol):
    def tensors(self, width: int) -> Shapes: ...


@dataclass(frozen=True)
class RMSNorm:
    """`x / sqrt(mean(x²) + eps) * weight`"""

    eps: float

    def tensors(self, width: int) -> Shapes:
        return {"weight": (width,)}


@dataclass(frozen=True)
class LayerNorm:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`"""

    eps: float

    def tensors(self, width: int) -> Shapes:
        return {"weight": (width,), "bias": (width,)}


Norm = RMSNorm | LayerNorm


def linear(
    name: str, outputs: int, inputs: int, bias: bool = False, *, sensitive: bool = False
) -> Shapes:
    shape = SensitiveShape(outputs, inputs) if sensitive else (outputs, inputs)
    shapes: Shapes = {f"{name}.weight": shape}
    return shapes | {f"{name}.bias": (outputs,)} if bias else shapes


def part(name: str, block: HasTensors | None, width: int) -> Shapes:
    """The tensors of a block inside another. A block that is None has none."""
    return {f"{name}.{key}": s for key, s in block.tensors(width).items()} if block else {}
