"""Thinking in a field that clients return unread: `signature` in Messages, and `encrypted_content`
in Responses.

Models expect their earlier thinking within a tool loop, and the prefix cache holds it. It is
encoded, not encrypted: the client could have asked to see it, and may send any thinking it likes.
"""

from base64 import b64decode, b64encode
from contextlib import suppress

_PREFIX = "headway:"


def encode_thinking(thinking: str) -> str:
    """Never empty, since some clients drop thinking whose field is."""
    return _PREFIX + b64encode(thinking.encode()).decode()


def decode_thinking(field: object) -> str:
    """Empty for a field that is not Headway's."""
    if isinstance(field, str) and field.startswith(_PREFIX):
        with suppress(ValueError):
            return b64decode(field.removeprefix(_PREFIX), validate=True).decode()
    return ""
