"""What passes between a grammar's worker and the process that uses it."""

import json
import pickle
from collections.abc import Mapping, Sequence
from signal import Signals
from struct import Struct
from typing import NamedTuple

from headway.engine.chat.conversation import ChatPrompt
from headway.engine.chat.grammar import chat_grammar
from headway.engine.chat.thinking import Thinking, ThinkingState
from headway.engine.chat.tools import Tool, ToolOptions
from headway.engine.structured_outputs import (
    FindGrammarError,
    GrammarDefinition,
    StructuredOutputsParams,
    invalid,
)
from headway.exceptions import InvalidRequest
from headway.models.reply_formats import THINKING_FORMATS, TOOL_FORMATS
from headway.scheduling.tokens.draft_lengths import DraftBounds
from headway.scheduling.tokens.drafts import Draft
from headway.validation.values import well_formed

WORKER_BYTES = 512 * 2**20

START = 0
"""The key of the mask for every reply's first token. Each reply has a greater key of its own."""
Tokens = Mapping[int, Sequence[int]]


class CompileRequest(NamedTuple):
    source: str
    """From `source_of`."""
    seconds: float
    mask_seconds: float
    """Limits on CPU time, for compiling and for each mask."""
    niceness: int
    later_niceness: int
    """Once the grammar has compiled."""


class Guess(NamedTuple):
    """Asks for a reply's drafts: the tokens that its grammar forces, and these where they fit."""

    tokens: Sequence[int]
    chances: Sequence[float]
    """As in `Sequence.draft_chances`."""
    bounds: DraftBounds


class MaskRequest(NamedTuple):
    """The only message to a worker. It gets one `WorkerMessage` in return."""

    tokens: Tokens
    """By a reply's key: its tokens since the last request."""
    guesses: Mapping[int, Guess]
    """By the key of each reply that wants drafts."""
    ended: Sequence[int]
    """The keys of replies to forget."""
    seconds: float
    """After this long the worker answers with what it has, and keeps the other tokens."""
    draft_seconds: float
    """Once every reply has its own mask, the worker goes on starting drafts' for this long."""
    compile: CompileRequest | None
    """In a worker's first request."""


class MaskedDraft(NamedTuple):
    """A draft that the grammar allows, and that does not complete it."""

    token: int
    confidence: float
    """That it is accepted if those before it are."""
    is_forced: bool
    """Whether the confidence is the grammar's, and not that of the guess."""
    allowed: bytes
    """The mask after it."""


class GrammarMask(NamedTuple):
    """What a grammar allows after a reply's tokens so far."""

    allowed: bytes = b""
    """A bit for each token that may come next, the lowest id first."""
    is_complete: bool = False
    """Whether nothing more may follow."""
    problem: str | None = None
    """Why the grammar cannot be followed from here."""
    drafts: Sequence[MaskedDraft] = ()

    def forced_draft(self) -> Draft | None:
        """None if the drafts are only the start of the guess that was sent."""
        if not any(each.is_forced for each in self.drafts):
            return None
        tokens = [each.token for each in self.drafts]
        return Draft("grammar", tokens, [each.confidence for each in self.drafts])


class MaskResponse(NamedTuple):
    masks: Mapping[int, GrammarMask]
    """By a reply's key."""
    seconds: float
    """Without `draft_seconds`."""
    memory: int
    """The most bytes that the worker has added to those that it began with."""
    draft_seconds: float = 0.0


WorkerMessage = MaskResponse | InvalidRequest | Signals
"""A signal comes from the launcher: the worker passed a limit, and has died of that signal."""

HEADER = Struct("!I")


def frame(message: MaskRequest | WorkerMessage) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data


def source_of(chat: ChatPrompt | None, structured: StructuredOutputsParams | None) -> str:
    """All that decides a reply's grammar, as JSON: the cache's key, and a worker's input.

    There must be a structured output, or tools.
    """
    source: dict[str, object] = {"structured": structured and vars(structured)}
    if chat and (chat.tool_options or chat.thinking.state is not ThinkingState.NEVER):
        thinking = chat.thinking.state.name, THINKING_FORMATS.index(chat.thinking.format)
        source |= {"thinking": thinking, "format": TOOL_FORMATS.index(chat.format)}
    if chat and (tools := chat.tool_options):
        offered = [[tool.name, None, None, tool.strict] for tool in tools.offered]
        allowed = [[x.name, None, x.parameters, x.strict, x.grammar] for x in tools.allowed]
        source["tools"] = offered, allowed, tools.is_required, tools.is_parallel
    try:
        return well_formed(json.dumps(source, ensure_ascii=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(f"must have JSON as its schema: {error}") from None


def definition_of(text: str, find_error: FindGrammarError) -> GrammarDefinition:
    """The grammar for a `source_of`. Only a worker calls this, since the user sets its cost."""
    source = json.loads(text)
    structured = source["structured"] and StructuredOutputsParams(**source["structured"])
    if "thinking" not in source:
        return [structured._definition()]
    tools = None
    if "tools" in source:
        *lists, is_required, is_parallel = source["tools"]
        offered, allowed = ([Tool(*fields) for fields in each] for each in lists)
        tools = ToolOptions(offered, allowed, is_required, is_parallel)
    state, index = source["thinking"]
    thinking = Thinking(ThinkingState[state], THINKING_FORMATS[index])
    return chat_grammar(thinking, tools, TOOL_FORMATS[source["format"]], structured, find_error)
