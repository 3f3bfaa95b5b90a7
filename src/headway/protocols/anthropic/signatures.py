"""A thinking block's signature, in which thinking that the client chose not to see comes back.

Models expect their earlier thinking within a tool loop, and the prefix cache holds it. It is
encoded, not encrypted: the client could have asked to see it, and may send any thinking it likes.
"""

from base64 import b64decode, b64encode
from contextlib import suppress

_PREFIX = "headway:"


def signature(hidden: str) -> str:
    """Never empty, since some clients drop a thinking block without a signature."""
    return _PREFIX + b64encode(hidden.encode()).decode()


def hidden_thinking(signature: object) -> str:
    """Empty for a signature that is not Headway's."""
    if isinstance(signature, str) and signature.startswith(_PREFIX):
        with suppress(ValueError):
            return b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    return ""
