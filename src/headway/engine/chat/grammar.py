"""One Lark grammar for a whole chat reply: thinking, then text, structured output or calls."""

from collections.abc import Mapping
from typing import Any

from headway.engine.chat.thinking import CLOSER, OPENER, Thinking
from headway.engine.chat.tool_formats import PROMPTED, SPACE, Tool, ToolFormat, ToolOptions
from headway.engine.structured_outputs import (
    FindGrammarError,
    GrammarDefinition,
    StructuredOutputsParams,
    invalid,
    literal,
    schema_grammar,
    without_patterns,
)
from headway.exceptions import InvalidRequest
from headway.validation.values import Json

MAX_CALLS = 32
"""The most schema-constrained calls in a reply, since a weak model may never stop by itself."""
_THINKING_RULES = f"""
ANY: /(?s:.*)/
THOUGHT: (ANY & ~(ANY {literal(CLOSER)} ANY)) {literal(CLOSER)}
"""


def chat_grammar(
    thinking: Thinking,
    tools: ToolOptions | None,
    format: ToolFormat,
    structured: StructuredOutputsParams | None,
    find_error: FindGrammarError,
) -> GrammarDefinition:
    """At least one of `tools` and `structured` must be given."""
    rules, parts = "", list[Json]()
    syntax_only = bool(tools and not structured and _needs_only_syntax(tools, format))
    if tools and syntax_only:
        rules, parts = _syntax_rules(tools, format)
    elif tools:
        rules, parts = _schema_rules(tools, format, find_error)
    if tools and not tools.is_required and not structured:
        start = _text_or_calls(thinking, format, syntax_only=syntax_only)
    else:
        bodies = [f"{format.opener and literal(format.opener)} calls"] if tools else []
        if structured and not (tools and tools.is_required):
            bodies.append("@shape")
            parts.append({"name": "shape", **structured._definition()})
        start = f"start: {_thought(thinking)} ({' | '.join(bodies)})"
    return [{"lark_grammar": start + rules + _THINKING_RULES}, *parts]


def _thought(thinking: Thinking) -> str:
    rest = r"THOUGHT /\n{1,2}/?"
    return {Thinking.MAYBE: f"({literal(OPENER)} {rest})?", Thinking.BEGUN: rest}.get(thinking, "")


def _text_or_calls(thinking: Thinking, format: ToolFormat, *, syntax_only: bool) -> str:
    """Text and thought are one lexeme, since the lexer is greedy and text would swallow a rule."""
    if not format.opener:
        calls = "MARK calls" if syntax_only else "calls"
        return f"start: PLAIN | {calls}\nPLAIN: ANY & ~(MARK ANY)"
    opener = literal(OPENER)
    prose = {
        Thinking.NEVER: "PLAIN",
        Thinking.MAYBE: f"{opener} THOUGHT PLAIN | (PLAIN & ~({opener} ANY))",
        Thinking.BEGUN: "THOUGHT PLAIN",
    }
    return f"""start: PROSE | PROSE_TO_MARK calls
PLAIN: ANY & ~(ANY MARK ANY)
PLAIN_TO_MARK: PLAIN MARK
PROSE: {prose[thinking]}
PROSE_TO_MARK: PROSE MARK"""


def _needs_only_syntax(tools: ToolOptions, format: ToolFormat) -> bool:
    """Whether to enforce JSON syntax alone, with which a model that knows its format does best."""
    asks_more = (
        tools.is_required or not tools.is_parallel or len(tools.allowed) < len(tools.offered)
    )
    return not (format == PROMPTED or asks_more or any(tool.strict for tool in tools.allowed))


def _syntax_rules(tools: ToolOptions, format: ToolFormat) -> tuple[str, list[Json]]:
    """`MARK` is the start of a call to a known tool, and `calls` is all that follows it."""
    header = format.any_header(tool.name for tool in tools.allowed)
    mark = f"{literal(format.opener)} /{header}/" if format.opener else f"/{header}/"
    more = (
        "(PLAIN_TO_MARK rest)* PLAIN?" if format.opener else '(AND_MARK rest)*\nAND_MARK: ";" MARK'
    )
    rules = f"""
MARK: {mark}
rest: " "? @object END
END: /{SPACE}\\}}/ {f"/{SPACE}/ {literal(format.closer)}" if format.closer else ""}
calls: rest {more}
"""
    loose = schema_grammar({"type": "object"}, item_separator=f",{SPACE}", key_separator=": ?")
    return rules, [{"name": "object", **loose}]


def _schema_rules(
    tools: ToolOptions, format: ToolFormat, find_error: FindGrammarError
) -> tuple[str, list[Json]]:
    """`calls` is all that follows the format's opener. With no opener, `MARK` starts a call."""
    headers = [literal(format.header(tool.name)) for tool in tools.allowed]
    options = " | ".join(f"{header} @tool{n}" for n, header in enumerate(headers))
    more = f"({literal(format.separator)} call){{0,{MAX_CALLS - 1}}}" if tools.is_parallel else ""
    lead, end = (text and literal(text) for text in (format.lead, format.tail + format.closer))
    rules = f"""
MARK: {literal(format.opener) if format.opener else " | ".join(headers)}
call: ({options}) "}}"
calls: {lead} call {more} {end}
"""
    schemas = [_arguments(tool, find_error) for tool in tools.allowed]
    return rules, [{"name": f"tool{n}", **schema} for n, schema in enumerate(schemas)]


def _arguments(tool: Tool, find_error: FindGrammarError) -> Json:
    """As much of a schema as can be enforced, unless the tool is strict."""
    schema: Mapping[str, Any] = tool.parameters or {"properties": {}}
    defaults: Json = {"type": "object"}
    if _lists_every_key(schema):
        defaults["additionalProperties"] = False
    try:
        if schema.get("type", "object") != "object":
            raise invalid('must have the type "object"')
        grammar = schema_grammar(defaults | dict(schema), lenient=not tool.strict)
    except InvalidRequest as error:
        raise _tool_error(tool, error) from None
    if not (problem := find_error([grammar])):
        return grammar
    if tool.strict:
        raise _tool_error(tool, invalid(f"cannot be followed: {problem}"))
    looser = without_patterns(grammar)
    return schema_grammar({"type": "object"}) if find_error([looser]) else looser


def _lists_every_key(schema: Mapping[str, Any]) -> bool:
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, dict) or schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
        return False
    return not isinstance(required, list) or all(str(name) in properties for name in required)


def _tool_error(tool: Tool, error: InvalidRequest) -> InvalidRequest:
    problem = str(error).removeprefix("structured_outputs")
    return InvalidRequest(f"tools: the parameters of {tool.name}{problem}", "tools")
