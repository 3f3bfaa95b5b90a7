"""What the Python API returns, in vLLM's shape."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from headway.backends.sampling import TokenLogprobs
from headway.checkpoints import Tokenizer
from headway.engine.messages import Delta, FinishReason, Request
from headway.exceptions import HeadwayError


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's natural log probability, and its text. Part of a character reads as U+FFFD."""

    logprob: float
    decoded_token: str


Logprobs = dict[int, Logprob]
"""One position: the token that stands there, then the likeliest tokens, by id."""


@dataclass(slots=True)
class CompletionOutput:
    """One reply. Its `finish_reason` is None until it ends, and its logprobs unless asked for."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] | None = None
    cumulative_logprob: float | None = None
    finish_reason: FinishReason | None = None


@dataclass(slots=True)
class RequestOutput:
    """A prompt and its replies."""

    request_id: str
    prompt: str | None
    """None if the prompt was given as token ids or messages."""
    prompt_token_ids: Sequence[int]
    outputs: list[CompletionOutput]
    """One for each of `n`."""
    prompt_logprobs: list[Logprobs | None] | None = None
    """The first entry is None, since nothing comes before the first token."""
    num_cached_tokens: int = 0
    finished: bool = False
    error: HeadwayError | None = None
    """Why the request failed. `LLM`'s methods raise it, and `Engine.step` leaves it here."""


class OutputBuilder:
    """Gathers the deltas of one prompt's requests."""

    def __init__(self, prompt: object, requests: Sequence[Request], tokenizer: Tokenizer) -> None:
        self.requests = requests
        self._tokenizer = tokenizer
        self._choices = {request.id: CompletionOutput(i) for i, request in enumerate(requests)}
        self._unfinished = len(requests)
        first, text = requests[0], prompt if isinstance(prompt, str) else None
        self.output = RequestOutput(first.id, text, first.prompt, list(self._choices.values()))

    def add(self, delta: Delta) -> None:
        output, choice = self.output, self._choices[delta.request_id]
        self._extend(choice, delta)
        if delta.prompt_logprobs is not None and output.prompt_logprobs is None:
            output.prompt_logprobs = [None, *map(self._logprobs, delta.prompt_logprobs)]
        if choice.index == 0 and not delta.error:
            output.num_cached_tokens = delta.cached_tokens
        self._unfinished -= delta.is_last
        output.error = output.error or delta.error
        output.finished = not self._unfinished

    def snapshot(self) -> RequestOutput:
        """Everything so far, in a copy that later deltas leave alone."""
        choices = [
            replace(c, token_ids=c.token_ids[:], logprobs=c.logprobs and c.logprobs[:])
            for c in self.output.outputs
        ]
        return replace(self.output, outputs=choices)

    def increment(self, delta: Delta) -> RequestOutput:
        """Only what `delta`, the latest, added."""
        choice = CompletionOutput(self._choices[delta.request_id].index)
        self._extend(choice, delta)
        return replace(self.output, outputs=[choice])

    def _extend(self, choice: CompletionOutput, delta: Delta) -> None:
        choice.text += delta.text
        choice.finish_reason = delta.finish_reason
        if delta.token is not None:
            choice.token_ids.append(delta.token)
        if delta.logprobs:
            choice.logprobs = choice.logprobs or []
            choice.logprobs.append(self._logprobs(delta.logprobs))
            choice.cumulative_logprob = (choice.cumulative_logprob or 0) + delta.logprobs.logprob

    def _logprobs(self, found: TokenLogprobs) -> Logprobs:
        return {
            token: Logprob(logprob, self._tokenizer.token_bytes(token).decode(errors="replace"))
            for token, logprob in [(found.token, found.logprob), *found.top]
        }
