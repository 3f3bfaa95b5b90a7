"""All that decides a reply's grammar, as JSON: a key for the cache, and a worker's input."""

import json

from headway.engine.chat.grammar import chat_grammar
from headway.engine.chat.prompt import ChatPrompt
from headway.engine.chat.thinking import Thinking
from headway.engine.chat.tool_formats import Tool, ToolFormat, ToolOptions
from headway.engine.structured_outputs import (
    FindGrammarError,
    GrammarDefinition,
    StructuredOutputsParams,
    invalid,
)


def source_of(chat: ChatPrompt | None, shape: StructuredOutputsParams | None) -> str:
    """There must be a `shape`, or tools."""
    source: dict[str, object] = {"shape": shape and vars(shape)}
    if chat and (chat.use or chat.thinking is not Thinking.NEVER):
        source |= {"thinking": chat.thinking.name, "format": vars(chat.format)}
    if chat and (use := chat.use):
        offered = [[tool.name, None, None, tool.strict] for tool in use.offered]
        allowed = [[tool.name, None, tool.parameters, tool.strict] for tool in use.allowed]
        source["use"] = offered, allowed, use.is_required, use.is_parallel
    try:
        return json.dumps(source)
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(f"must have JSON as its schema: {error}") from None


def definition_of(text: str, fault: FindGrammarError) -> GrammarDefinition:
    """Its cost depends on the user's input, so only a worker calls it."""
    source = json.loads(text)
    shape = source["shape"] and StructuredOutputsParams(**source["shape"])
    if "thinking" not in source:
        return [shape._definition()]
    use = None
    if "use" in source:
        *lists, is_required, is_parallel = source["use"]
        offered, allowed = ([Tool(*fields) for fields in each] for each in lists)
        use = ToolOptions(offered, allowed, is_required, is_parallel)
    format = ToolFormat(**source["format"])
    return chat_grammar(Thinking[source["thinking"]], use, format, shape, fault)
