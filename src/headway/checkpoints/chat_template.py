"""A checkpoint's chat template, run in a sandbox with all that transformers offers templates."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, Self

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from headway.checkpoints.source import Source, damaged
from headway.checkpoints.tokenizer_config import TokenizerConfig
from headway.exceptions import CheckpointError

_PROBE_TIME = datetime(2026, 1, 1)
"""Probes are compared with one another, so a template's clock must not move between them."""


class ChatTemplate:
    """Renders messages as a prompt. `for_tools` is a second template, for chats that have tools."""

    def __init__(self, text: str, special_tokens: Mapping[str, str], for_tools: str = "") -> None:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(text)
            self._for_tools = environment.from_string(for_tools) if for_tools else self._template
        except TemplateSyntaxError as error:
            raise CheckpointError(
                f"line {error.lineno} of the chat template is not valid ({error.message}); "
                "correct it"
            ) from error
        self._defaults = {**special_tokens, "tools": None, "documents": None}
        self.source = text + for_tools
        self._quoted_words = frozenset(re.findall(r"""["'](\w+)["']""", self.source))

    @classmethod
    def of(cls, text: str, special_tokens: Mapping[str, str], for_tools: str) -> Self | None:
        """None if the checkpoint has neither template. Either one serves in place of the other."""
        return cls(text or for_tools, special_tokens, for_tools) if text or for_tools else None

    def knows_role(self, role: str) -> bool:
        """Whether the template names the role, rather than copying out whichever it is given."""
        return role in self._quoted_words

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
    ) -> str:
        """A template is a program, so this may raise any exception."""
        template = self._template if variables.get("tools") is None else self._for_tools
        return template.render(
            {**self._defaults, **variables},
            messages=messages,
            add_generation_prompt=add_generation_prompt,
        )

    def try_render(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> str:
        """For probing what the template supports. Returns "" if the template raises."""
        variables = {"strftime_now": _PROBE_TIME.strftime, **variables}
        try:
            return self.render(messages, add_generation_prompt=False, variables=variables)
        except Exception:
            return ""


def read_chat_template(source: Source, config: TokenizerConfig) -> ChatTemplate | None:
    text, for_tools = (config.chat_templates.get(name, "") for name in ("default", "tool_use"))
    find = source.find_if_known if text else source.find
    if path := find("chat_template.jinja"):
        second = source.find_supplement("additional_chat_templates/tool_use.jinja")
        text, for_tools = _read_text(path), _read_text(second) if second else ""
    return ChatTemplate.of(text, config.special_tokens, for_tools)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise damaged(path, "not UTF-8") from error


class _Sandbox(ImmutableSandboxedEnvironment):
    """Reads plain data directly. On a long chat, the general checks take most of the time."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and not hasattr(obj, attribute):
            return obj[attribute]
        if type(obj) is Namespace and attribute[0] != "_":
            value = getattr(obj, attribute, None)
            if type(value) in (bool, int, str):
                return value
        return super().getattr(obj, attribute)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it has no effect."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, unlike what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
