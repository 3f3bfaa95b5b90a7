"""The fields of a chat that offer tools, and say how they may be used."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from headway.engine.chat.tool_formats import Tool, ToolOptions
from headway.exceptions import InvalidRequest
from headway.protocols.body import Fields
from headway.protocols.parsing import FAIL_FAST, Json, expects

MAX_TOOLS = 512

ToolName = Annotated[
    str,
    StringConstraints(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$"),
    expects("1 to 128 letters, digits and _.:-"),
]


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class FunctionTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[list[FunctionTool], Field(min_length=1), FAIL_FAST]


class SomeTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


Tools = Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS), FAIL_FAST]
ToolChoice = Annotated[
    Literal["none", "auto", "required"] | FunctionTool | SomeTools,
    expects('none, auto, required or {"type": "function", "function": {"name": ...}}'),
]


def tool_use(
    given: Sequence[FunctionTool], choice: ToolChoice = "auto", *, is_parallel: bool = True
) -> ToolOptions | None:
    functions = [each.function for each in given]
    tools = {f.name: Tool(f.name, f.description, f.parameters, f.strict) for f in functions}
    if len(tools) < len(functions):
        ((name, _),) = Counter(each.name for each in functions).most_common(1)
        raise InvalidRequest(f"tools has the name {name} more than once", "tools")
    match choice:
        case FunctionTool():
            names, mode, is_parallel = [choice.function.name], "required", False
        case SomeTools(allowed_tools=some):
            names, mode = [each.function.name for each in some.tools], some.mode
        case _:
            names, mode = list(tools), choice
    if mode == "none" or (mode == "auto" and not names):
        return None
    if not names or (unknown := set(names) - tools.keys()):
        lacking = min(unknown) if names else "a tool"
        raise InvalidRequest(f"tool_choice asks for {lacking}, which tools lacks", "tool_choice")
    allowed = [tools[name] for name in dict.fromkeys(names)]
    return ToolOptions(list(tools.values()), allowed, mode == "required", is_parallel)
