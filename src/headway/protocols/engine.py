"""All that a wire format needs of a language model."""

from collections.abc import AsyncGenerator, Sequence
from typing import Protocol

from headway.llm.messages import Delta, Request


class Engine(Protocol):
    def generate(self, requests: Sequence[Request]) -> AsyncGenerator[list[Delta], None]:
        """Yields the deltas that have come since the last yield, until every request has ended.

        A delta's error is raised instead. Closing the generator aborts what is unfinished.
        """
