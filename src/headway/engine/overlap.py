"""Finds the text to hold back while a stop string or a tag may be arriving."""


def start_of_overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts, or `len(text)` if none does."""
    at = text.find(stop[:1], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[:1], at + 1)
    return at if at >= 0 else len(text)
