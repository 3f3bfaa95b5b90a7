"""The interface between a model's host, which reads the engine, and an API's reply format."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

from headway.engine.messages import Delta, Request
from headway.validation.values import Json


class ReplyIdentity(NamedTuple):
    """The parts of a reply that are random or read from the clock. A resumed reply reuses them."""

    model: str
    id: str
    created: int

    @classmethod
    def new(cls, model: str) -> Self:
        return cls(model, secrets.token_hex(12), int(time.time()))


class ReplyRenderer(ABC):
    """Turns the engine's deltas into one reply. It never waits and never calls the engine.

    Call `start`, and then pass every delta either to `chunks`, or to `collect` before `whole`.
    Its state must depend neither on how deltas are grouped into calls nor on their logprobs,
    since a stream is resumed by passing all its earlier deltas at once, without logprobs.
    """

    requests: Sequence[Request]
    """What the engine must generate for this reply."""

    @abstractmethod
    def start(self, identity: ReplyIdentity) -> None: ...

    @abstractmethod
    def chunks(self, deltas: Sequence[Delta]) -> list[Json]:
        """The stream's next chunks, if any. The opening chunks come with the first deltas, so that
        a request that fails in the queue has sent nothing. The closing ones come with the last."""

    @abstractmethod
    def collect(self, deltas: Sequence[Delta]) -> None: ...

    @abstractmethod
    def whole(self) -> Json: ...
