"""The ways in which models write tool calls."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headway.checkpoints.chat_template import ChatTemplate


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
class ToolOptions:
    offered: Sequence[Tool]
    """What the prompt shows. At least one."""
    allowed: Sequence[Tool]
    """What may be called. At least one."""
    is_required: bool
    is_parallel: bool


SPACE = r"[ \n]{0,8}"


@dataclass(frozen=True)
class ToolFormat:
    """A reply has `opener`, `lead`, the calls with `separator` between, `tail` and `closer`."""

    opener: str
    """Without one, calls are the whole reply."""
    lead: str
    separator: str
    tail: str
    closer: str
    key: str
    """Of a call's arguments."""

    def header(self, name: str) -> str:
        """A call up to its arguments."""
        return f'{{"name": {json.dumps(name)}, "{self.key}": '

    def any_header(self, names: Iterable[str]) -> str:
        """The same with any spacing, as a pattern that Python and Rust read alike."""
        known = "|".join(name.replace(".", r"\.") for name in names)
        words = r"\{", '"name"', ":", f'"({known})"', ",", f'"{self.key}"', ":"
        return SPACE + SPACE.join(words)

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """From each call's name and its arguments as JSON."""
        listed = self.separator.join(f"{self.header(name)}{text}}}" for name, text in calls)
        return f"{self.opener}{self.lead}{listed}{self.tail}{self.closer}"


HERMES = ToolFormat(
    "<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n", "</tool_call>", "arguments"
)
LLAMA = ToolFormat("", "", "; ", "", "", "parameters")
PROMPTED = ToolFormat("<tool_call>", "[", ", ", "]", "</tool_call>", "arguments")
"""For a template that knows neither. It is the one that SmolLM2 was trained on."""


def format_of(template: ChatTemplate) -> ToolFormat:
    """By how the template writes a call, if it also shows the tools."""
    tool = Tool("probe", "ProbeDescription", None, strict=False)
    call = {"id": "probe0000", "type": "function", "function": {"name": "probe", "arguments": {}}}
    messages: list[dict[str, object]] = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    text = template.try_render(messages, {"tools": [tool.render()]})
    for each in (HERMES, LLAMA) if "ProbeDescription" in text else ():
        if re.search(each.opener + each.any_header(["probe"]), text):
            return each
    return PROMPTED
