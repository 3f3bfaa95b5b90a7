"""All that a wire format needs of a language model, and what its host needs of a wire format."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple, Protocol, Self

from headway.engine.messages import Delta, Request
from headway.protocols.parsing import Json


class LanguageModel(Protocol):
    def generate(self, requests: Sequence[Request]) -> AsyncGenerator[list[Delta], None]:
        """Yields the deltas that have come since the last yield, until every request has ended.

        A delta's error is raised instead. Closing the generator aborts what is unfinished.
        """


class ReplyIdentity(NamedTuple):
    """All that a reply takes from chance or the clock, so that any replica can go on with it."""

    model: str
    token: str
    created: int

    @classmethod
    def new(cls, model: str) -> Self:
        return cls(model, secrets.token_hex(12), int(time.time()))


class Reply(ABC):
    """One reply in the making. Call either `whole` or `chunks`, once."""

    prompt_logprob_values = 0
    """How many it is sure to hold by its end."""

    @abstractmethod
    async def whole(self, engine: LanguageModel, stamp: ReplyIdentity) -> Json: ...

    @abstractmethod
    def chunks(
        self, engine: LanguageModel, stamp: ReplyIdentity
    ) -> AsyncGenerator[list[Json], None]:
        """Yields one list, which may be empty, for each that the engine yields, and at most one
        more at the end. So a request that fails in the queue raises before any chunk goes out."""
