"""The tools of a Messages request, and which of them the model is offered."""

import json
import re
from collections.abc import Sequence
from typing import Literal

from headway.exceptions import InvalidRequest
from headway.protocols.body import Fields
from headway.protocols.openai.tools import Function, ToolName, TranslatedTool
from headway.validation.values import Json, refusal

_HOSTED_TYPE = re.compile(
    r"(?!bash|browser|computer|memory|text_editor)\w+_\d{8}|tool_search_tool_\w+|mcp_toolset"
)
"""Tools that Anthropic's servers run, which are not offered. The dated types that a client runs
are refused: the client depends on them, and only Anthropic's models know their parameters."""


class ToolDefinition(Fields):
    type: str = "custom"
    name: ToolName | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False
    defer_loading: bool = False

    def function(self, where: str) -> Json:
        for field in ("name", "input_schema"):
            if getattr(self, field) is None:
                raise InvalidRequest(f"{where}.{field} is required", f"{where}.{field}")
        function = self.model_dump(include={"name", "description", "strict"}, exclude_defaults=True)
        return function | {"parameters": self.input_schema}


class ToolChoiceSettings(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    def to_chat(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise InvalidRequest("tool_choice.name is required", "tool_choice.name")
        return {"type": "function", "function": {"name": self.name}}


class DeclaredTools:
    """Follows a conversation as it loads and removes tools.

    A deferred tool is defined in the message that loads it. It stays out of the list at the top of
    the prompt, where a new entry would cost the whole prefix cache.
    """

    def __init__(self, tools: Sequence[ToolDefinition], chosen: str | None) -> None:
        # Tools stay deferred only if the model has a tool of the client's that could load them.
        has_hosted_search = any(tool.type.startswith("tool_search_tool") for tool in tools)
        defers = not has_hosted_search and not all(tool.defer_loading for tool in tools)
        self._functions: dict[str, Json] = {}
        self._listed: set[str] = set()  # at the top of the prompt
        self._callable: set[str] = set()
        for i, tool in enumerate(tools):
            if tool.name in self._functions:
                raise InvalidRequest(f"tools has the name {tool.name} more than once", "tools")
            name = self.define(tool, f"tools[{i}]")
            if chosen and tool.name == chosen != name:
                problem = f"tool_choice asks for {chosen}, a hosted tool that Headway lacks"
                raise InvalidRequest(problem, "tool_choice")
            if name and (name == chosen or not (defers and tool.defer_loading)):
                self._listed.add(name)
                self._callable.add(name)

    def define(self, tool: ToolDefinition, where: str) -> str | None:
        """Returns the tool's name, or None for a hosted tool."""
        if _HOSTED_TYPE.fullmatch(tool.type):
            return None
        if tool.type != "custom":
            expected = "be custom, for a tool with a name and an input_schema"
            raise refusal(f"{where}.type", expected, tool.type)
        self._functions[str(tool.name)] = tool.function(where)
        return tool.name

    def load(self, name: str) -> str:
        """Returns what the model is told."""
        if name not in self._functions:
            return self.remove(name)
        self._callable.add(name)
        shown = {key: value for key, value in self._functions[name].items() if key != "strict"}
        return f"<function>{json.dumps(shown, ensure_ascii=False)}</function>"

    def remove(self, name: str) -> str:
        """Returns what the model is told."""
        self._callable.discard(name)
        return f"The tool {name} is not available."

    def to_chat(self) -> list[Json]:
        return [{"type": "function", "function": function} for function in self._offered()]

    def for_own_engine(self) -> list[TranslatedTool]:
        return [
            TranslatedTool(function=Function(**each), is_deferred=each["name"] not in self._listed)
            for each in self._offered()
        ]

    def _offered(self) -> list[Json]:
        return [function for name, function in self._functions.items() if name in self._callable]
