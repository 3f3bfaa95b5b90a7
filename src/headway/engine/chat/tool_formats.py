"""A request's tools, and the formats in which models write calls to them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headway.checkpoints.chat_template import ChatTemplate

SPACE = r"[ \n]{0,8}"


@dataclass(frozen=True)
class Tool:
    name: str
    """Has only letters, digits and `_.:-`."""
    description: str | None
    parameters: Mapping[str, Any] | None
    """A JSON Schema. Without one, it takes no arguments."""
    strict: bool
    """Whether to refuse a schema that cannot be enforced in full."""
    grammar: str | None = None
    """For a custom tool, whose one parameter is a string: the Lark grammar of that string."""

    def render(self) -> dict[str, Any]:
        """The tool as chat templates expect it."""
        function = {
            "name": self.name,
            "description": self.description or "",
            "parameters": self.parameters or {"type": "object", "properties": {}},
        }
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolOptions:
    """A request's `tools`, `tool_choice` and `parallel_tool_calls`."""

    offered: Sequence[Tool]
    allowed: Sequence[Tool]
    """The prompt shows `offered`, and the reply may call `allowed`. Neither is empty."""
    is_required: bool
    is_parallel: bool


@dataclass(frozen=True)
class ToolFormat:
    """A reply has `opener`, `lead`, the calls with `separator` between, `tail` and `closer`."""

    opener: str
    """Empty if calls make up the whole reply."""
    lead: str
    separator: str
    tail: str
    closer: str
    key: str
    """The JSON key under which a call has its arguments."""

    def header(self, name: str) -> str:
        """The text of a call up to its arguments."""
        return f'{{"name": {json.dumps(name)}, "{self.key}": '

    def any_header(self, names: Iterable[str]) -> str:
        """A regex, valid in Python and Rust, for any of these tools' headers with any spacing."""
        known = "|".join(name.replace(".", r"\.") for name in names)
        words = r"\{", '"name"', ":", f'"({known})"', ",", f'"{self.key}"', ":"
        return SPACE + SPACE.join(words)

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """The text of these calls, each given as a name and its arguments in JSON."""
        listed = self.separator.join(f"{self.header(name)}{text}}}" for name, text in calls)
        return f"{self.opener}{self.lead}{listed}{self.tail}{self.closer}"


HERMES = ToolFormat(
    "<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n", "</tool_call>", "arguments"
)
LLAMA = ToolFormat("", "", "; ", "", "", "parameters")
PROMPTED = ToolFormat("<tool_call>", "[", ", ", "]", "</tool_call>", "arguments")
"""Taught in the prompt when the template has neither format. SmolLM2 was trained on it."""


def format_of(template: ChatTemplate) -> ToolFormat:
    """Detects the format by rendering a call. A template that shows no tools gets `PROMPTED`."""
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
