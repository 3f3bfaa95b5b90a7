"""The tools of one request, and how they may be used."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tool:
    name: str
    """Of letters, digits and `_.:-`."""
    description: str | None
    parameters: Mapping[str, Any] | None
    """A JSON Schema. Without one, it takes no arguments."""
    strict: bool
    """Whether to refuse a schema that cannot be enforced in full."""

    def render(self) -> dict[str, Any]:
        """As chat templates expect it."""
        function = {
            "name": self.name,
            "description": self.description or "",
            "parameters": self.parameters or {"type": "object", "properties": {}},
        }
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolUse:
    offered: Sequence[Tool]
    """What the prompt shows. At least one."""
    allowed: Sequence[Tool]
    """What may be called. At least one."""
    is_required: bool
    is_parallel: bool
