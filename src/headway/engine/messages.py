"""What passes between a caller and an engine: requests in, deltas out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from headway.backends.sampling import Sampling, TokenLogprobs
from headway.engine.chat.conversation import ChatPrompt
from headway.engine.chat.thinking import ThinkingBudget
from headway.engine.grammars.pool import GrammarMatcher
from headway.engine.line_limits import LineLimits
from headway.exceptions import HeadwayError
from headway.scheduling.tokens.sequence import NO_HINTS, ReuseHints
from headway.telemetry.stats import Stopwatch
from headway.urgency import Urgency

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True, slots=True)
class Request:
    """One sequence to generate, checked and with every default filled in."""

    id: str
    prompt: Sequence[int]
    sampling: Sampling
    max_tokens: int
    urgency: Urgency
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    """The checkpoint's end-of-turn ids are among these, unless the caller ignores them."""
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    output: Sequence[int] = ()
    """The tokens that the caller has had already, from this engine or another. Generation goes on
    from them as if it had never stopped. They count towards `max_tokens`."""
    continues_text: bool = True
    """Whether the output carries on the prompt's text, so that a leading space belongs to it.
    A chat reply starts afresh unless it was prefilled, or has a structured output, whose grammar
    says where spaces go."""
    chat: ChatPrompt | None = None
    """The prompt, if it is a chat. Stop strings then apply only to the reply's answer."""
    line_limits: LineLimits | None = None
    """A reply that reaches one ends with `length`."""
    hints: ReuseHints = NO_HINTS
    matcher: GrammarMatcher | None = None
    thinking_budget: ThinkingBudget | None = None
    """Changes as the reply grows, so each request has its own."""
    stopwatch: Stopwatch | None = None
    """For a caller that wants to know how long it waits."""


@dataclass(slots=True)
class Delta:
    """One more token of a request. The last delta has a `finish_reason` or an `error`."""

    request_id: str
    token: int | None = None
    """The new token. One that stops the reply counts, but adds no text."""
    text: str = ""
    """Whole characters only, and nothing that may yet turn out to be part of a stop string."""
    logprobs: TokenLogprobs | None = None
    prompt_logprobs: Sequence[TokenLogprobs] | None = None
    """On a request's first delta, if asked for: an entry for each prompt token but the first."""
    cached_tokens: int = 0
    """How many of the prompt's tokens came from the prefix cache. The same on every delta."""
    finish_reason: FinishReason | None = None
    stop_string: str | None = None
    error: HeadwayError | None = None

    @property
    def is_last(self) -> bool:
        return self.finish_reason is not None or self.error is not None
