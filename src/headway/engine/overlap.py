"""Finds how much of a streamed text to hold back, since a stop string or a tag may begin in it."""


def start_of_overlap(text: str, sought: str) -> int:
    """Where the longest end of `text` that begins `sought` starts, or `len(text)` if none does."""
    at = text.find(sought[:1], max(0, len(text) - len(sought) + 1))
    while at >= 0 and not sought.startswith(text[at:]):
        at = text.find(sought[:1], at + 1)
    return at if at >= 0 else len(text)
