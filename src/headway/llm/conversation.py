"""From chat messages to the text of a prompt, with no message lost on the way."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from headway.checkpoints.chat_template import ChatTemplate
from headway.exceptions import InvalidRequest
from headway.llm.checks import refusal
from headway.llm.tools.definitions import Tool
from headway.llm.tools.formats import PROMPTED, ToolFormat
from headway.llm.tools.history import adapt, plain_calls

Message = Mapping[str, Any]
"""A `role` and a `content`: a string, None or a list of text parts. Templates see other keys."""

ROLES = ("system", "developer", "user", "assistant", "tool")

_MARKER = "HeadwayMessage{}Marker"
_MARKERS = re.compile(_MARKER.format(r"(\d+)"))


def render_conversation(
    template: ChatTemplate,
    messages: Sequence[Message],
    *,
    add_generation_prompt: bool,
    continue_final_message: bool = False,
    variables: Mapping[str, Any],
    tools: Sequence[Tool] = (),
    format: ToolFormat = PROMPTED,
) -> tuple[str, str]:
    """The prompt in two parts: up to the reply, and as much of the reply as has been given."""
    if not isinstance(messages, list | tuple) or not messages:
        raise refusal("messages", "be a list of at least one message", messages)
    if not isinstance(variables, Mapping):
        raise refusal("chat_template_kwargs", "map names to values", variables)
    for name in ("messages", "add_generation_prompt"):
        if name in variables:
            raise InvalidRequest(
                f"chat_template_kwargs cannot set {name}; give it as a field of its own",
                "chat_template_kwargs",
            )

    if tools and format is not PROMPTED:
        variables = {**variables, "tools": [tool.render() for tool in tools]}

    def render(conversation: Sequence[Message]) -> str:
        conversation = adapt(conversation, tools, format, template)
        try:
            return template.render(
                conversation, add_generation_prompt=add_generation_prompt, variables=variables
            )
        except Exception as error:  # whatever the template's own code raises on these messages
            cause = " ".join(str(error)[:300].split())
            raise _invalid(f"the model's chat template refused the messages: {cause}") from error

    plain = [_plain(message, f"messages[{i}]", template) for i, message in enumerate(messages)]
    # Templates trim and rewrite content, so its absence from the text would prove nothing.
    # A rendering with a marker for each content shows which messages get through.
    marked = [
        {**message, "content": message["content"] and _MARKER.format(i)}
        for i, message in enumerate(plain)
    ]
    shown = set(map(int, _MARKERS.findall(render(marked))))
    for i, message in enumerate(plain):
        # Hermes shows a turn's calls in place of its text, and that turn is the model's own.
        if message["content"] and i not in shown and "tool_calls" not in message:
            raise _invalid(
                f"the model's chat template would drop messages[{i}], whose role is "
                f"{messages[i]['role']!r}; move its text into a user message"
            )
    return _left_open(plain, render) if continue_final_message else (render(plain), "")


def _left_open(
    messages: Sequence[Message], render: Callable[[Sequence[Message]], str]
) -> tuple[str, str]:
    """The last text goes around the template, which would trim it and end its turn."""
    *earlier, last = messages
    if last["role"] == "assistant" and "tool_calls" not in last:
        marker = _MARKER.format(len(earlier))
        before, found, _ = render([*earlier, {**last, "content": marker}]).rpartition(marker)
        if found:
            return before, last["content"]
    raise _invalid(
        f"messages[{len(earlier)}] cannot be continued: it must be the assistant's, and have no "
        "tool calls; after a call, send its result"
    )


def _plain(message: object, where: str, template: ChatTemplate) -> Message:
    """The message with a role that the template can use, and its content as one string."""
    if not isinstance(message, Mapping):
        raise _invalid(f"{where} must have a role and a content; got {message!r:.60}")
    role = message.get("role")
    if role not in ROLES:
        raise _invalid(f"{where}.role must be one of {', '.join(ROLES)}; got {role!r:.60}")
    if role == "developer" and not template.knows_role(role):
        role = "system"
    # Templates ask whether a key such as `tool_calls` is there, not whether it holds anything.
    others = {key: value for key, value in message.items() if value not in (None, [])}
    if "tool_calls" in others:
        others["tool_calls"] = plain_calls(others["tool_calls"], f"{where}.tool_calls")
    if "reasoning" in others:
        others.setdefault("reasoning_content", others["reasoning"])
    return {**others, "role": role, "content": _text(message.get("content"), f"{where}.content")}


def _text(content: object, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise _invalid(f"{where} must be a string or a list of text parts; got {content!r:.60}")
    texts = []
    for i, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind not in ("text", "refusal"):
                raise _invalid(f"{where}[{i}] has the type {kind!r:.60}; only text is supported")
            case _:
                raise _invalid(
                    f'{where}[{i}] must be {{"type": "text", "text": "..."}}; got {part!r:.60}'
                )
    return "\n".join(texts)


def _invalid(message: str) -> InvalidRequest:
    return InvalidRequest(message, "messages")
