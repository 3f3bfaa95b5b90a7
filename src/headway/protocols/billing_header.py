"""Drops the billing header with which Claude Code begins its system prompt.

The header changes from one request to the next, so no prompt behind it could come from a cache.
Gateways carry it into the other APIs too. A model's handle imports this, so it needs no pydantic.
"""

import re
from collections.abc import Mapping
from typing import Any

_HEADER = re.compile(
    # Gateways may join the instructions to the header's last `key=value;`, on the same line.
    r"\s*+x-anthropic-billing-header:(?:(?:[ \t]*+[\w.-]++=[^\s;]*+;?)+|.*)\s*",
    re.IGNORECASE,
)


def without_billing_header(body: Mapping[str, Any]) -> dict[str, Any]:
    """Takes any route's body, still unchecked. What held nothing but the header is left out."""
    fields = dict(body)
    for name in ("system", "instructions"):
        if (rest := _after_header(fields.get(name))) is not None:
            fields[name] = rest
            if not rest:
                del fields[name]
    for name in ("messages", "input"):
        match fields.get(name):
            case [{"role": "system" | "developer", "content": content} as first, *later]:
                if (rest := _after_header(content)) is not None:
                    fields[name] = [{**first, "content": rest}, *later] if rest else later
    return fields


def _after_header(content: Any) -> str | list[object] | None:
    """The rest of a string or of a list of blocks, or None if it does not begin with the header."""
    match content:
        case str() if found := _HEADER.match(content):
            return content[found.end() :]
        case [{"text": str(text)} as first, *later] if (rest := _after_header(text)) is not None:
            return [{**first, "text": rest}, *later] if rest else later
    return None
