"""A request's tools, and the format in which a model writes calls to them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headway.checkpoints import Tokenizer
from headway.checkpoints.chat_template import ChatTemplate
from headway.models.reply_formats import PROMPTED, PROMPTED_HERMES, TOOL_FORMATS, ToolFormat

_ARGUMENTS = {"key": "ProbeValue"}
_CALL_ID = "probe0000"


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

    def held(self, format: ToolFormat, *, has_shape: bool) -> list[Tool]:
        """The tools that are held to their schemas. A model that knows its format does best with
        the syntax alone, so that is all that is enforced unless the request asks for more."""
        forbidden = {tool.name for tool in self.offered} - {tool.name for tool in self.allowed}
        asks_more = self.is_required or not self.is_parallel or forbidden or has_shape
        if asks_more or format.is_prompted or any(tool.strict for tool in self.allowed):
            return list(self.allowed)
        return [tool for tool in self.allowed if tool.grammar is not None]


def format_of(template: ChatTemplate, tokenizer: Tokenizer) -> ToolFormat:
    """The format in which the template writes a call.

    Some templates list the tools and leave calls to the content. Their format is the one whose
    opener the prompt mentions, or else the vocabulary has. Any other template gets a prompted one.
    """
    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
    tool = Tool("probe", "ProbeDescription", schema, strict=False)
    function = {"name": "probe", "arguments": _ARGUMENTS}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    messages: list[dict[str, object]] = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    text = template.try_render(messages, {"tools": [tool.render()]})
    if "ProbeDescription" not in text:
        return prompted_format_of(tokenizer)
    if "ProbeValue" in text:
        found = [each for each in TOOL_FORMATS if any(x in text for x in _probe_calls(each))] or [
            each
            for each in TOOL_FORMATS
            if any(_squeezed(x) in _squeezed(text) for x in _probe_calls(each))
        ]
    else:
        usual = [(each.openers[0], each) for each in TOOL_FORMATS if each.openers]
        found = [each for opener, each in usual if opener in text]
        found += [each for opener, each in usual if tokenizer.token_id(opener) is not None]
    return found[0] if found else prompted_format_of(tokenizer)


def prompted_format_of(tokenizer: Tokenizer) -> ToolFormat:
    return PROMPTED if tokenizer.token_id("<tool_call>") is None else PROMPTED_HERMES


def _probe_calls(format: ToolFormat) -> list[str]:
    """Each spelling of the probe's call, up to the end of its arguments."""
    arguments = format.arguments.write(_ARGUMENTS) if format.arguments else json.dumps(_ARGUMENTS)
    return [
        opener + format.lead + header.replace("$name", "probe").replace("$id", _CALL_ID) + arguments
        for opener in format.openers or [""]
        for header in format.headers
    ]


def _squeezed(text: str) -> str:
    """Templates of one format differ in their spacing and their quotes."""
    return re.sub(r"""[\s"']""", "", text)
