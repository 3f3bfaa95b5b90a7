"""One grammar for a whole chat reply: its thinking, and then its text, its shape or its calls."""

from headway.engine.chat.thinking import CLOSER, OPENER, Thinking
from headway.engine.chat.tools.definitions import ToolUse
from headway.engine.chat.tools.formats import ToolFormat
from headway.engine.chat.tools.grammar import exact_rules, free_rules, is_left_free
from headway.engine.schemas import Definition, Fault, Json
from headway.engine.structured import StructuredOutputsParams, literal

_THOUGHT = f"""
ANY: /(?s:.*)/
THOUGHT: (ANY & ~(ANY {literal(CLOSER)} ANY)) {literal(CLOSER)}
"""


def chat_grammar(
    thinking: Thinking,
    use: ToolUse | None,
    format: ToolFormat,
    shape: StructuredOutputsParams | None,
    fault: Fault,
) -> Definition:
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
