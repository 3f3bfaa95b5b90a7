"""Finds the prompt in a request to a language model, without a tokenizer."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import islice

from headway.scheduling.routing.affinity import MAX_PREFIX_HASHES

_MOST_PARTS = 8


def prompt_parts(body: Mapping[str, object]) -> Iterator[Sequence[Hashable]]:
    """The body has not been checked yet, so whatever has another shape is passed over."""
    messages, prompt = body.get("messages", body.get("input")), body.get("prompt")
    yield from _texts(body.get("system") or body.get("instructions"))
    if isinstance(messages, list):
        for message in islice(messages, MAX_PREFIX_HASHES):
            if isinstance(message, dict):
                yield from _texts(message.get("content"))
    elif isinstance(prompt, str | list) and prompt:
        is_batch = isinstance(prompt, list) and isinstance(prompt[0], str | list)
        yield prompt[0] if is_batch else prompt


def _texts(content: object) -> Iterator[str]:
    for part in content[:_MOST_PARTS] if isinstance(content, list) else [content]:
        if isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
            yield text
