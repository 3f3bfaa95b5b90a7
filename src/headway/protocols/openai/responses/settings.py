"""The objects in a request that say how to reply, and their spellings in a chat."""

from typing import Annotated, Literal

from pydantic import Field

from headway.exceptions import InvalidRequest
from headway.protocols.body import Fields
from headway.protocols.openai.tools import ToolName
from headway.protocols.parsing import FAIL_FAST, Json, expects


class NamedFunction(Fields):
    type: Annotated[Literal["function"], expects("function, as no other tool is supported")]
    name: ToolName

    def in_chat(self) -> Json:
        return {"function": dict(self)}


class OfferedFunction(NamedFunction):
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class AllowedFunctions(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedFunction], Field(min_length=1), FAIL_FAST]

    def in_chat(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.in_chat() for tool in self.tools]}
        return {"type": self.type, "allowed_tools": allowed}


FunctionChoice = Annotated[
    Literal["none", "auto", "required"] | NamedFunction | AllowedFunctions,
    expects('none, auto, required, {"type": "function", "name": ...} or allowed_tools'),
]


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    description: str | None = None
    schema_: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None
    """The schema is always enforced."""

    def in_chat(self) -> Json:
        if self.type == "json_schema" and self.schema_ is None:
            raise InvalidRequest("text.format.schema is required", "text.format.schema")
        return {"type": self.type, "json_schema": {"schema": self.schema_}}

    def echo(self) -> Json:
        if self.type != "json_schema":
            return {"type": self.type}
        return self.model_dump(by_alias=True, exclude={"schema_"}) | {"schema": self.schema_}


class TextSettings(Fields):
    format: TextFormat = TextFormat()
    verbosity: Annotated[Literal["medium"], expects("medium, as no other is supported")] = "medium"


class ReasoningSettings(Fields):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
