"""One Lark grammar for a whole chat reply: thinking, then text, structured output or calls.

There are two sets of rules for calls: one enforces only their syntax, and one their schemas too.
Each defines `MARK`, which commits the reply to a call, `calls`, `text_and_calls`, and `after_lead`,
which is the calls from the first header on.
"""

from headway.engine.chat.argument_grammar import ANY, any_arguments, tool_arguments
from headway.engine.chat.thinking import Thinking, ThinkingState
from headway.engine.chat.tools import Tool, ToolOptions
from headway.engine.structured_outputs import (
    FindGrammarError,
    GrammarDefinition,
    StructuredOutputsParams,
    literal,
)
from headway.models.reply_formats import ToolFormat, pattern
from headway.validation.values import Json

MAX_CALLS = 32
"""The most schema-constrained calls in a reply, since a weak model may never stop by itself."""
_TEXT_RULES = f"""
TEXT: {ANY}
UNMARKED_TEXT: {ANY} & ~(MARK {ANY})
text_to_mark[lazy]: {ANY} MARK
"""
"""llguidance's lexer is greedy, so text would swallow a mark. A lazy rule wins once it matches."""


def chat_grammar(
    thinking: Thinking,
    tools: ToolOptions | None,
    format: ToolFormat,
    structured: StructuredOutputsParams | None,
    find_error: FindGrammarError,
) -> GrammarDefinition:
    """At least one of `tools` and `structured` must be given."""
    rules, parts = "", list[Json]()
    shape = structured._definition() if structured and not (tools and tools.is_required) else None
    if tools and (held := tools.held(format, has_shape=structured is not None)):
        rules, parts = _schema_rules(tools, held, format, shape, find_error)
    elif tools:
        rules, parts = _syntax_rules(tools, format), any_arguments(format, "any")
    unclosed = []  # the ways in which a thought may end without its closer
    if tools and not tools.is_required and not structured:
        unclosed.append("TEXT")  # a model that was denied its end would go on to the token limit
        body = "TEXT | text_and_calls" if format.openers else "UNMARKED_TEXT | calls"
    else:
        bodies = ["MARK calls" if format.openers else "calls"] if tools else []
        if shape:
            opener = "" if thinking.state is ThinkingState.NEVER else thinking.format.answer_opener
            bodies.append(f"{opener and literal(opener)} @shape")
            parts.append({"name": "shape", **shape})
        body = " | ".join(bodies)
    if tools and format.thought_ender:
        unclosed.append("thought_to_call after_lead")
        rules += f"thought_to_call[lazy]: {ANY} {literal(format.thought_ender)}\n"
    return [{"lark_grammar": _start(thinking, body, unclosed) + rules}, *parts]


def _start(thinking: Thinking, body: str, unclosed: list[str]) -> str:
    by_state = {
        ThinkingState.NEVER: "body",
        ThinkingState.MAYBE: "think in_thought | body",
        ThinkingState.BEGUN: "in_thought",
    }
    in_thought = " | ".join([r"thought /\n{1,2}/? body", *unclosed])
    return rf"""start: {by_state[thinking.state]}
body: {body}
in_thought: {in_thought}
think[lazy]: /\n{{0,2}}/ {literal(thinking.format.opener)}
thought[lazy]: {ANY} {literal(thinking.format.closer)}
"""


def _syntax_rules(tools: ToolOptions, format: ToolFormat) -> str:
    """`MARK` is the start of a call to a known tool, and `calls` is all that follows it. With no
    opener, `calls` includes it. Spacing is free, and text may follow a call."""
    name = _any_of(*(tool.name for tool in tools.allowed))
    header = pattern(*format.headers, name=name)
    lead = f"{pattern(format.lead)}?"
    footer, end = pattern(*format.footers), format.tail + format.closer
    more = f"(/{footer}{pattern(format.separator)}{header}/ @any)*" if format.lists_calls else ""
    # Where the header ends with the name, a mark may be only the start of a longer one.
    rest_of_name = "/[a-zA-Z0-9_.:-]+/?" if format.headers[0].strip().endswith("$name") else ""
    last = f"/{footer}{pattern(end)}/" if end or any(format.footers) else ""
    calls = "block (text_to_mark block)* TEXT" if format.separator else "block"
    return f"""{_TEXT_RULES}
MARK: /{_any_of(*format.all_openers)}{lead}{header}/
text_and_calls: text_to_mark calls
after_lead: /{header}/ calls
block: {rest_of_name} @any {more} {last}
calls: {calls if format.openers else "MARK block"}
"""


def _schema_rules(
    tools: ToolOptions,
    held: list[Tool],
    format: ToolFormat,
    shape: Json | None,
    find_error: FindGrammarError,
) -> tuple[str, list[Json]]:
    """`MARK` is the opener, and `calls` is all that follows it. With no opener, `calls` begins with
    `MARK`, which is a header up to the end of the tool's name."""
    mark, options = _any_of(*format.openers), []
    if not format.openers:
        starts = (header.partition('$name"')[0] + '$name"' for header in format.headers)
        mark = pattern(*starts, name=_any_of(*(tool.name for tool in tools.allowed)))
    parts = any_arguments(format, "any") if len(held) < len(tools.allowed) else []
    for n, tool in enumerate(tools.allowed):
        name = f"tool{n}" if tool in held else "any"
        parts += tool_arguments(tool, format, name, find_error) if tool in held else []
        options.append(f"{_header(tool, format, shape, is_required=tools.is_required)} @{name}")
    footer = f"/{_any_of(*format.footers)}/" if any(format.footers) else ""
    more = ""
    if tools.is_parallel and format.separator:
        more = f"({literal(format.separator)} call){{0,{MAX_CALLS - 1}}}"
    lead, end = (text and literal(text) for text in (format.lead, format.tail + format.closer))
    bare = f"""| text_to_bare_opener after_lead
text_to_bare_opener[lazy]: {ANY} {literal(format.bare_opener)}"""
    rules = f"""{_TEXT_RULES}
MARK: /{mark}/
text_and_calls: text_to_mark calls {bare if format.bare_opener else ""}
call: ({" | ".join(options)}) {footer}
calls: {lead} after_lead
after_lead: call {more} {end}
"""
    return rules, parts


def _header(tool: Tool, format: ToolFormat, shape: Json | None, *, is_required: bool) -> str:
    """With no opener, a header must also tell a call from an answer."""
    name = _any_of(tool.name)
    if format.openers:
        return f"/{pattern(*format.headers, name=name, any_spacing=False)}/"
    if not (shape or is_required):  # in a spelling that is not allowed here, a call would be text
        return f"/{pattern(*format.headers, name=name)} ?/"
    header = format.headers[0].replace("$name", tool.name)
    if not (shape and "json_schema" in shape):
        return literal(header)
    # The lexer is greedy, so up to the name the header must have the lexemes of the answer's JSON.
    # JSON with free spacing skips the space after a colon.
    key, _, rest = header.removeprefix("{").partition(": ")
    colon = shape["json_schema"]["x-guidance"].get("key_separator", ":")
    return " ".join(map(literal, ("{", key, colon, rest)))


def _any_of(*spellings: str) -> str:
    return pattern(*spellings, any_spacing=False)
