"""One grammar for a whole chat reply: its thinking, and then its text, its shape or its calls."""

from collections.abc import Mapping
from typing import Any

from headway.engine.chat.thinking import CLOSER, OPENER, Thinking
from headway.engine.chat.tool_formats import PROMPTED, SPACE, Tool, ToolFormat, ToolOptions
from headway.engine.structured_outputs import (
    FindGrammarError,
    GrammarDefinition,
    Json,
    StructuredOutputsParams,
    invalid,
    literal,
    schema_grammar,
    without_patterns,
)
from headway.exceptions import InvalidRequest

MAX_CALLS = 32
"""In one reply, where they are held to their schemas. A weak model may never stop by itself."""


def is_left_free(use: ToolOptions, format: ToolFormat) -> bool:
    """A model that knows its format does best if only its JSON's syntax is enforced."""
    asks_more = use.is_required or not use.is_parallel or len(use.allowed) < len(use.offered)
    return not (format == PROMPTED or asks_more or any(tool.strict for tool in use.allowed))


def free_rules(use: ToolOptions, format: ToolFormat) -> tuple[str, list[Json]]:
    """`MARK` is the start of a call to a known tool, and `calls` is all that follows it."""
    header = format.any_header(tool.name for tool in use.allowed)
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


def exact_rules(
    use: ToolOptions, format: ToolFormat, fault: FindGrammarError
) -> tuple[str, list[Json]]:
    """`calls` is all that follows the format's opener. Without one, `MARK` is how they begin."""
    headers = [literal(format.header(tool.name)) for tool in use.allowed]
    options = " | ".join(f"{header} @tool{n}" for n, header in enumerate(headers))
    more = f"({literal(format.separator)} call){{0,{MAX_CALLS - 1}}}" if use.is_parallel else ""
    lead, end = (text and literal(text) for text in (format.lead, format.tail + format.closer))
    rules = f"""
MARK: {literal(format.opener) if format.opener else " | ".join(headers)}
call: ({options}) "}}"
calls: {lead} call {more} {end}
"""
    schemas = [_arguments(tool, fault) for tool in use.allowed]
    return rules, [{"name": f"tool{n}", **schema} for n, schema in enumerate(schemas)]


def _arguments(tool: Tool, fault: FindGrammarError) -> Json:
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
        raise _blame(tool, error) from None
    if not (problem := fault([grammar])):
        return grammar
    if tool.strict:
        raise _blame(tool, invalid(f"cannot be followed: {problem}"))
    looser = without_patterns(grammar)
    return schema_grammar({"type": "object"}) if fault([looser]) else looser


def _lists_every_key(schema: Mapping[str, Any]) -> bool:
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, dict) or schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
        return False
    return not isinstance(required, list) or all(str(name) in properties for name in required)


def _blame(tool: Tool, error: InvalidRequest) -> InvalidRequest:
    problem = str(error).removeprefix("structured_outputs")
    return InvalidRequest(f"tools: the parameters of {tool.name}{problem}", "tools")


_THOUGHT = f"""
ANY: /(?s:.*)/
THOUGHT: (ANY & ~(ANY {literal(CLOSER)} ANY)) {literal(CLOSER)}
"""


def chat_grammar(
    thinking: Thinking,
    use: ToolOptions | None,
    format: ToolFormat,
    shape: StructuredOutputsParams | None,
    fault: FindGrammarError,
) -> GrammarDefinition:
    """There must be a `shape`, or tools."""
    rules, parts = "", list[Json]()
    is_free = bool(use and not shape and is_left_free(use, format))
    if use:
        rules, parts = free_rules(use, format) if is_free else exact_rules(use, format, fault)
    if use and not use.is_required and not shape:
        start = _text_or_calls(thinking, format, is_free=is_free)
    else:
        bodies = [f"{format.opener and literal(format.opener)} calls"] if use else []
        if shape and not (use and use.is_required):
            bodies.append("@shape")
            parts.append({"name": "shape", **shape._definition()})
        start = f"start: {_thought(thinking)} ({' | '.join(bodies)})"
    return [{"lark_grammar": start + rules + _THOUGHT}, *parts]


def _thought(thinking: Thinking) -> str:
    rest = r"THOUGHT /\n{1,2}/?"
    return {Thinking.MAYBE: f"({literal(OPENER)} {rest})?", Thinking.BEGUN: rest}.get(thinking, "")


def _text_or_calls(thinking: Thinking, format: ToolFormat, *, is_free: bool) -> str:
    """Text and thought are one lexeme, since the lexer is greedy and text would swallow a rule."""
    if not format.opener:
        calls = "MARK calls" if is_free else "calls"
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
