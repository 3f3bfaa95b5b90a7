"""The tools of a Responses request, and the functions that a chat offers in their place."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, model_validator
from pydantic_core import PydanticCustomError

from headway.exceptions import InvalidRequest
from headway.protocols.body import Fields
from headway.protocols.openai.custom_tools import InputGrammar, custom_function
from headway.protocols.openai.tools import MAX_TOOLS, Function, ToolName, TranslatedTool, by_type
from headway.protocols.parsing import FAIL_FAST, expects
from headway.validation.values import Json

_MAX_JOINED_NAME = 64  # what OpenAI's chat API allows, and so many upstreams


class ResponsesFunction(Function):
    type: Annotated[Literal["function"], expects("function or custom")]

    def as_function(self) -> Json:
        return self.model_dump(exclude={"type"}, exclude_unset=True)


class FreeText(Fields):
    type: Annotated[Literal["text"], expects("text or grammar")] = "text"


class GrammarFormat(InputGrammar):
    type: Literal["grammar"]


class ResponsesCustom(Fields):
    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: Annotated[FreeText | GrammarFormat, by_type({"grammar": GrammarFormat}, FreeText)] = (
        FreeText()
    )

    @property
    def grammar(self) -> InputGrammar | None:
        return self.format if isinstance(self.format, GrammarFormat) else None

    def as_function(self) -> Json:
        return custom_function(self.name, self.description, self.grammar)


_Member = Annotated[
    ResponsesFunction | ResponsesCustom, by_type({"custom": ResponsesCustom}, ResponsesFunction)
]


class Namespace(Fields):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[list[_Member], FAIL_FAST]


class ToolSearch(Fields):
    """Finds more tools. It is offered if the client runs it, and is a hosted tool otherwise."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: Json | None = None

    @property
    def name(self) -> str:
        return self.type

    def as_function(self) -> Json:
        return self.model_dump(include={"description", "parameters"}, exclude_none=True)


class HostedTool(Fields):
    """A tool that is built into OpenAI's service or its models, such as `web_search`."""

    type: str

    @model_validator(mode="before")
    @classmethod
    def _has_no_name(cls, value: object) -> object:
        """New types keep appearing, but a tool with a name is the client's, with a wrong type."""
        if isinstance(value, dict) and value.get("type") and value.get("name"):
            raise PydanticCustomError(
                "expected", "must have the type function, custom or namespace"
            )
        return value


_TOOL_TYPES: dict[str, type[Fields]] = {
    "function": ResponsesFunction,
    "custom": ResponsesCustom,
    "namespace": Namespace,
    "tool_search": ToolSearch,
}
ClientTool = ResponsesFunction | ResponsesCustom | ToolSearch
ResponsesTool = Annotated[ClientTool | Namespace | HostedTool, by_type(_TOOL_TYPES, HostedTool)]
ResponsesTools = Annotated[list[ResponsesTool], Field(max_length=MAX_TOOLS), FAIL_FAST]


def is_hosted(tool: ResponsesTool) -> bool:
    return isinstance(tool, HostedTool) or (
        isinstance(tool, ToolSearch) and tool.execution == "server"
    )


class ChosenTool(Fields):
    type: str
    name: ToolName | None = None
    namespace: ToolName | None = None


class ChosenTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ChosenTool], Field(min_length=1, max_length=MAX_TOOLS), FAIL_FAST]


ResponsesToolChoice = Annotated[
    Literal["none", "auto", "required"]
    | Annotated[ChosenTool | ChosenTools, by_type({"allowed_tools": ChosenTools}, ChosenTool)],
    expects('none, auto, required, {"type": "function", "name": ...} or allowed_tools'),
]


@dataclass(frozen=True)
class OfferedTool:
    """A tool as the client knows it, and as the model does."""

    given: ClientTool
    namespace: str | None
    function: Json
    is_deferred: bool

    def is_chosen_by(self, choice: ChosenTool) -> bool:
        if choice.type == "namespace":
            return bool(self.namespace) and choice.name == self.namespace
        # The Agents SDK spells a namespace's function with a dot.
        spellings = (self.namespace, self.given.name), (None, f"{self.namespace}.{self.given.name}")
        asked = choice.namespace, choice.name or choice.type
        return choice.type == self.given.type and asked in spellings

    def for_own_engine(self) -> TranslatedTool:
        grammar = self.given.grammar if isinstance(self.given, ResponsesCustom) else None
        return TranslatedTool(
            function=Function(**self.function),
            grammar=grammar.lark() if grammar else None,
            is_deferred=self.is_deferred,
        )


class OfferedTools:
    """Every tool that a reply may call, each under a function's name of its own."""

    def __init__(self, tools: Iterable[ResponsesTool]) -> None:
        self.by_name: dict[str, OfferedTool] = {}
        self._names: dict[tuple[str | None, str], str] = {}  # by namespace and the client's name
        self._taken: set[str] = set()
        members = list(_members(tools))
        for namespace, tool, _ in members:  # first, so that no joined name takes one of these
            if not namespace:
                self.function_name(None, tool.name)
        for namespace, tool, preface in members:
            if self.function_name(namespace, tool.name) in self.by_name:
                name = f"{namespace}.{tool.name}" if namespace else tool.name
                raise InvalidRequest(f"tools has the name {name} more than once", "tools")
            self._add(namespace, tool, preface, is_deferred=False)

    def add(self, tools: Iterable[ResponsesTool], *, is_deferred: bool) -> list[Json]:
        """Adds the tools that an item of the input defines, and returns their functions."""
        return [self._add(*member, is_deferred=is_deferred) for member in _members(tools)]

    def function_name(self, namespace: str | None, name: str) -> str:
        """The same in every request with these tools, so that earlier turns stay cached."""
        if (namespace, name) not in self._names:
            joined = wanted = f"{namespace.rstrip('_')}__{name}" if namespace else name
            while joined in self._taken or (namespace and len(joined) > _MAX_JOINED_NAME):
                checksum = zlib.crc32(f"{namespace} {joined}".encode())
                joined = f"{wanted[-(_MAX_JOINED_NAME - 9) :]}_{checksum:08x}"
            self._taken.add(joined)
            self._names[namespace, name] = joined
        return self._names[namespace, name]

    def chat_choice(self, choice: ResponsesToolChoice) -> str | Json:
        match choice:
            case ChosenTool():
                functions = self._chosen([choice], "required")
                return functions[0] if len(functions) == 1 else _allowed(functions, "required")
            case ChosenTools(tools=chosen, mode=mode):
                functions = self._chosen(chosen, mode)
                return _allowed(functions, mode) if functions else "none"
        return choice

    def _chosen(self, chosen: list[ChosenTool], mode: str) -> list[Json]:
        names = dict.fromkeys(name for each in chosen for name in self._chosen_names(each))
        if not names and mode == "required":
            raise InvalidRequest(
                f"tool_choice asks for {chosen[0].type:.60}, a hosted tool, which is not offered; "
                "choose a function or a custom tool",
                "tool_choice",
            )
        return [{"type": "function", "function": {"name": name}} for name in names]

    def _chosen_names(self, choice: ChosenTool) -> list[str]:
        tools = self.by_name.items()
        names = [name for name, tool in tools if tool.is_chosen_by(choice)]
        if not (names or choice.namespace):  # OpenAI's own type for a choice has no namespace
            wanted = choice.type, choice.name
            names = [name for name, tool in tools if (tool.given.type, tool.given.name) == wanted]
        if not names and choice.type in ("function", "custom", "namespace"):
            raise InvalidRequest(
                f"tool_choice asks for {choice.name or 'no name'}, which tools lacks", "tool_choice"
            )
        return names

    def _add(
        self, namespace: str | None, tool: ClientTool, preface: str, *, is_deferred: bool
    ) -> Json:
        name, function = self.function_name(namespace, tool.name), tool.as_function()
        if preface:
            function["description"] = f"{preface}\n\n{function.get('description', '')}".rstrip()
        function["name"] = name
        known = self.by_name.get(name)  # a search may find a tool that the prompt lists already
        if not (known and is_deferred and not known.is_deferred):
            self.by_name[name] = OfferedTool(tool, namespace, function, is_deferred)
        if len(self.by_name) > MAX_TOOLS:
            raise InvalidRequest(f"tools and input define more than {MAX_TOOLS} tools", "tools")
        return function


def _allowed(functions: list[Json], mode: str) -> Json:
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": functions}}


def _members(tools: Iterable[ResponsesTool]) -> Iterator[tuple[str | None, ClientTool, str]]:
    """Each tool to offer, after its namespace. The first of a namespace brings its description."""
    for tool in tools:
        if isinstance(tool, Namespace):
            for i, member in enumerate(tool.tools):
                preface = tool.description and f"About all {tool.name} tools: {tool.description}"
                yield tool.name, member, "" if i else preface
        elif isinstance(tool, ClientTool) and not is_hosted(tool):
            yield None, tool, ""
