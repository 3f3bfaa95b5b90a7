"""What Ray has under `ray.dag`: graphs of tasks and actors' calls, such as `f.bind(1)`."""

from headway.runtime.api.dag import (
    ClassMethodNode,
    ClassNode,
    DAGNode,
    FunctionNode,
    MultiOutputNode,
)
from headway.runtime.api.graphs import InputNode

__all__ = [
    "ClassMethodNode",
    "ClassNode",
    "DAGNode",
    "FunctionNode",
    "InputNode",
    "MultiOutputNode",
]
