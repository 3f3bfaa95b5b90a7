"""How models write their thinking and their tool calls.

Each format is described once, here. The reply's parser and its grammar are both derived from that.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import astuple, dataclass, replace

SPACE = r"[ \n]{0,8}"
"""Every regex here is valid both in Python and in llguidance."""
MARKER = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")
"""The parts of a format that a vocabulary may have as single tokens."""


@dataclass(frozen=True)
class ThinkingFormat:
    name: str
    opener: str
    closer: str
    answer_opener: str = ""
    """What the model must write before its answer."""
    answer_markup: tuple[str, ...] = ()
    """What it may write around its answer, and is no part of that."""
    has_channels: bool = False
    """Whether the model may think at any point. If not, a thought can only come first, and its
    tags are text anywhere else."""
    recipient_marks: tuple[str, ...] = ()
    """What addresses a message to a tool. Such a message is no thought, whatever its channel."""

    @property
    def markup_in_answer(self) -> tuple[str, ...]:
        tags = (self.opener, self.closer) if self.has_channels else ()
        return (*tags, *self.answer_markup, *self.recipient_marks)


_HARMONY_HEADER_ENDS = tuple(
    f"{content_type}<|message|>"
    for content_type in (" <|constrain|>json", "<|constrain|>json", " json", " code", "")
)

THINK_TAGS = ThinkingFormat("think", "<think>", "</think>")
THINKING_FORMATS = (
    ThinkingFormat(
        "harmony",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answer_opener="<|channel|>final<|message|>",
        # A header is dropped piece by piece, since gpt-oss repeats pieces and leaves them out.
        answer_markup=(
            "<|channel|>final",
            "<|channel|>commentary",
            "<|channel|>commentary to=assistant",
            " <|constrain|>JSON<|message|>",
            *_HARMONY_HEADER_ENDS,
        ),
        has_channels=True,
        recipient_marks=(" to=", "<|channel|>commentary to=", "<|channel|>analysis to="),
    ),
    ThinkingFormat(
        "gemma4",
        "<|channel>thought",
        "<channel|>",
        answer_markup=("<|channel>",),
        has_channels=True,
    ),
    ThinkingFormat("mistral", "[THINK]", "[/THINK]"),
    replace(THINK_TAGS, name="granite", answer_markup=("<response>", "</response>")),
    THINK_TAGS,
)


@dataclass(frozen=True)
class TaggedArguments:
    """Each key and each value stands between tags. Strings have no quotes, and other values are
    JSON, so only the tool's schema tells the string 7 from the number."""

    before_key: str
    after_key: str
    after_value: str
    closer: str

    def write(self, arguments: Mapping[str, object]) -> str:
        pairs = (
            self.before_key + key + self.after_key + self.value(value) + self.after_value
            for key, value in arguments.items()
        )
        return "".join(pairs) + self.closer

    def value(self, value: object) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class LiteralArguments:
    """Bare keys, and values whose spelling shows their type, as in Python or JSON."""

    opener: str
    assign: str
    separator: str
    closer: str
    raw_quote: str = ""
    """Encloses a string that has no escapes. A format that has one writes nested objects as it
    writes the arguments. Any other writes its values as Python does."""

    def write(self, arguments: Mapping[str, object]) -> str:
        pairs = (key + self.assign + self.value(value) for key, value in arguments.items())
        return self.opener + self.separator.join(pairs) + self.closer

    def value(self, value: object) -> str:
        match value:
            case str() if self.raw_quote:
                return self.raw_quote + value + self.raw_quote
            case dict() if self.raw_quote:
                return self.write(value)
            case list():
                return f"[{self.separator.join(map(self.value, value))}]"
            case bool() | None if not self.raw_quote:
                return repr(value)
        return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A reply's calls are an opener, `lead`, the calls with `separator` between, `tail` and
    `closer`. A call is a header, its arguments and a footer.

    Where models spell a part in several ways, the usual one comes first. `$name` stands for the
    tool's name, and `$id` for an id that the model makes up.
    """

    name: str
    openers: tuple[str, ...]
    """Empty if calls make up the whole reply."""
    lead: str = ""
    bare_opener: str = ""
    """The end of `lead`, if models sometimes begin there and leave out the opener."""
    headers: tuple[str, ...]
    arguments: TaggedArguments | LiteralArguments | None = None
    """None for a JSON object."""
    footers: tuple[str, ...] = ("",)
    separator: str = ""
    """Empty if a reply has only one call."""
    tail: str = ""
    closer: str = ""
    interrupts_thought: bool = False
    """Whether models sometimes begin a call without closing their thought."""
    is_prompted: bool = False
    """Whether Headway explains the tools and the format, since the template does not."""

    @property
    def all_openers(self) -> tuple[str, ...]:
        return (*self.openers, self.bare_opener) if self.bare_opener else self.openers

    @property
    def thought_ender(self) -> str:
        """The start of a call, if that ends a thought. A thought may mention the opener alone."""
        return self.openers[0] + self.lead if self.interrupts_thought else ""

    @property
    def lists_calls(self) -> bool:
        """Whether one opener serves several calls."""
        return bool(self.separator) and not any(each in self.separator for each in self.openers)

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """The text of these calls, each given as a name and its arguments in JSON."""
        listed = self.separator.join(
            self.headers[0].replace("$name", name) + self._arguments(text) + self.footers[0]
            for name, text in calls
        )
        return "".join((*self.openers[:1], self.lead, listed, self.tail, self.closer))

    def _arguments(self, text: str) -> str:
        """Arguments that are not an object, as when a reply was cut short, stay as they are."""
        try:
            parsed = self.arguments and json.loads(text)
        except ValueError:
            return text
        return self.arguments.write(parsed) if self.arguments and isinstance(parsed, dict) else text


_JSON_HEADERS = ('{"name": "$name", "arguments": ',)

HERMES = ToolFormat(
    name="hermes",
    openers=("<tool_call>",),
    lead="\n",
    headers=_JSON_HEADERS,
    footers=("}",),
    separator="\n</tool_call>\n<tool_call>\n",
    tail="\n",
    closer="</tool_call>",
)
_JSON_LIST = replace(HERMES, lead="[", separator=", ", tail="]")
PROMPTED = replace(_JSON_LIST, name="prompted", is_prompted=True)
"""Taught in the prompt when the template has no format that is known. SmolLM2 was trained on it."""
PROMPTED_HERMES = replace(HERMES, name="prompted-hermes", is_prompted=True)
"""Taught in its place to a model that has <tool_call> as a token, and so has learnt this form."""
GRANITE = replace(_JSON_LIST, name="granite", openers=("<|tool_call|>", "<tool_call>"), closer="")
MISTRAL_NEMO = replace(
    GRANITE, name="mistral-nemo", openers=("[TOOL_CALLS]",), footers=("}", ', "id": "$id"}')
)
MISTRAL = ToolFormat(
    name="mistral",
    openers=("[TOOL_CALLS]",),
    headers=("$name[ARGS]", "$name[CALL_ID]$id[ARGS]"),
    separator="[TOOL_CALLS]",
)
LLAMA = ToolFormat(
    name="llama",
    openers=(),
    headers=(
        '{"name": "$name", "parameters": ',
        '{"type": "function", "name": "$name", "parameters": ',
    ),
    footers=("}",),
    separator="; ",
)
HARMONY = ToolFormat(
    name="harmony",
    # The recipient may stand after the channel or before it.
    openers=(
        "<|channel|>commentary to=functions.",
        "<|channel|>analysis to=functions.",
        " to=functions.",
    ),
    headers=tuple(
        f"$name{channel}{end}"
        for channel in ("", "<|channel|>commentary", "<|channel|>analysis")
        for end in _HARMONY_HEADER_ENDS
    ),
)
QWEN_XML = ToolFormat(
    name="qwen-xml",
    openers=("<tool_call>",),
    lead="\n<function=",
    bare_opener="<function=",
    headers=("$name>\n",),
    arguments=TaggedArguments("<parameter=", ">\n", "\n</parameter>\n", "</function>"),
    separator="\n</tool_call>\n<tool_call>\n<function=",
    tail="\n",
    closer="</tool_call>",
    interrupts_thought=True,
)
GLM = ToolFormat(
    name="glm",
    openers=("<tool_call>",),
    headers=("$name",),
    arguments=TaggedArguments("<arg_key>", "</arg_key><arg_value>", "</arg_value>", "</tool_call>"),
    separator="<tool_call>",
)
GLM_LINES = ToolFormat(
    name="glm-lines",
    openers=("<tool_call>",),
    headers=("$name\n",),
    arguments=TaggedArguments(
        "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n", "</tool_call>"
    ),
    separator="\n<tool_call>",
)
GEMMA4 = ToolFormat(
    name="gemma4",
    openers=("<|tool_call>",),
    lead="call:",
    headers=("$name",),
    arguments=LiteralArguments("{", ":", ",", "}", raw_quote='<|"|>'),
    separator="<tool_call|><|tool_call>call:",
    closer="<tool_call|>",
    interrupts_thought=True,
)
LFM2 = ToolFormat(
    name="lfm2",
    openers=("<|tool_call_start|>",),
    lead="[",
    headers=("$name",),
    arguments=LiteralArguments("(", "=", ", ", ")"),
    separator=", ",
    tail="]",
    closer="<|tool_call_end|>",
)
TOOL_FORMATS = (
    *(HERMES, QWEN_XML, GLM, GLM_LINES, GEMMA4, HARMONY, LFM2),
    *(MISTRAL, MISTRAL_NEMO, GRANITE, LLAMA, PROMPTED, PROMPTED_HERMES),
)


def pattern(*spellings: str, name: str = "", any_spacing: bool = True) -> str:
    """A regex for a part of a format, given one for the tool's name. With `any_spacing`, space may
    stand before each word."""
    options = []
    for text in spellings:
        words = re.findall(r'"[^"]*"|[^\s">]*>|[^\s">]+', text)
        regex = "".join(SPACE + _escape(word) for word in words) if any_spacing else _escape(text)
        options.append(regex.replace(r"\$name", name).replace(r"\$id", "[0-9A-Za-z]{1,16}"))
    return f"(?:{'|'.join(dict.fromkeys(options))})"


def _escape(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$/]", r"\\\g<0>", text).replace("\n", r"\n")


def reply_markers(added_tokens: Collection[str]) -> frozenset[str]:
    """The markers of each format whose first marker is among a vocabulary's added tokens.

    That condition keeps out a token such as <|end|>, which other models use to end a turn.
    """
    found = (MARKER.findall(str(astuple(each))) for each in (*THINKING_FORMATS, *TOOL_FORMATS))
    known = (markers for markers in found if markers and markers[0] in added_tokens)
    return frozenset(x for markers in known for x in markers if x in added_tokens)
