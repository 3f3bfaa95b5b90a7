"""The tools of a Responses request, and its choice among them."""

from typing import Annotated, Literal

from pydantic import Field

from headway.protocols.body import Fields
from headway.protocols.openai.chat import ToolName
from headway.protocols.parsing import FAIL_FAST, expects
from headway.validation.values import Json


class NamedFunction(Fields):
    type: Annotated[Literal["function"], expects("function, as no other tool is supported")]
    name: ToolName

    def to_chat(self) -> Json:
        return {"function": dict(self)}


class OfferedFunction(NamedFunction):
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class AllowedFunctions(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedFunction], Field(min_length=1), FAIL_FAST]

    def to_chat(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.to_chat() for tool in self.tools]}
        return {"type": self.type, "allowed_tools": allowed}


FunctionChoice = Annotated[
    Literal["none", "auto", "required"] | NamedFunction | AllowedFunctions,
    expects('none, auto, required, {"type": "function", "name": ...} or allowed_tools'),
]
