"""The objects in a request that say how to reply, and their spellings in a chat."""

from typing import Annotated, Literal

from pydantic import Field

from headway.exceptions import InvalidRequest
from headway.protocols.body import Fields
from headway.protocols.openai.tools import ToolName
from headway.protocols.parsing import Json, Whole, expects


class CustomTool(Fields):
    type: Annotated[Literal["custom"], expects("custom, as no other tool is supported")] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json
    strict: bool = False

    def in_chat(self) -> Json:
        return {"function": {**dict(self), "parameters": self.input_schema}}


class CustomToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    def in_chat(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise InvalidRequest("tool_choice.name is required", "tool_choice.name")
        return {"function": {"name": self.name}}


class ThinkingSettings(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    display: Literal["summarized", "omitted"] = "summarized"
    budget_tokens: Whole | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"] = "json_schema"
    schema_: Json = Field(alias="schema")

    def in_chat(self) -> Json:
        return {"type": self.type, "json_schema": {"schema": self.schema_}}


class OutputConfig(Fields):
    format: OutputFormat | None = None
    effort: str | None = None
