"""One request inside an engine: what it asks of each step, and what it makes of the result."""

from collections import Counter

from headway.backends.interface import SampleRequest, Scoring, SequenceResult
from headway.backends.sampling import TokenLogprobs
from headway.checkpoints import Tokenizer
from headway.engine.detokenizer import Detokenizer
from headway.engine.grammars.messages import GrammarMask
from headway.engine.messages import Delta, Request
from headway.exceptions import EngineError
from headway.scheduling.tokens.sequence import Sequence
from headway.scheduling.tokens.steps import ScheduledChunk

MOST_LOST_STEPS = 5
"""How many stages may die under a request that gets no further before it takes the blame."""


class RequestState:
    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.request = request
        self.sequence = Sequence(
            request.id,
            list(request.prompt),
            request.urgency,
            scores_prompt=request.prompt_logprobs is not None and not request.output,
        )
        self.sequence.tokens += request.output
        self._text = Detokenizer(tokenizer, request.stop, continues_text=request.continues_text)
        for token in request.output:
            self._text.add(token)
        self._follow_budget()
        self._allowed = request.matcher.allowed if request.matcher else None
        self._held: Delta | None = None  # until the grammar says whether its token ends the reply
        self.sequence.awaits_mask = bool(request.matcher and request.output)
        self._scores: list[TokenLogprobs] = []  # for the prompt's tokens from the second on
        self._losses = Counter[int]()  # by how far it had come

    @property
    def output(self) -> list[int]:
        """The tokens that the caller has been given."""
        tokens = self.sequence.tokens
        return tokens[self.sequence.prompt_len : len(tokens) - (self._held is not None)]

    def draw(self, chunk: ScheduledChunk) -> SampleRequest | None:
        request, sequence = self.request, self.sequence
        if not (chunk.ends_sequence and request.max_tokens):
            return None
        tokens = sequence.tokens  # which would be most of a message to a stage
        history = tokens if request.sampling.adjusts_logits else range(len(tokens))
        allowed = self._allowed
        if request.thinking_budget:
            allowed = request.thinking_budget.narrow(allowed)
        return SampleRequest(
            request.sampling, history, sequence.prompt_len, request.logprobs, allowed
        )

    def scoring(self, chunk: ScheduledChunk) -> Scoring | None:
        if not self.sequence.scores_prompt or len(self._scores) == self.sequence.prompt_len - 1:
            return None
        targets = self.request.prompt[chunk.start + 1 : chunk.start + 1 + chunk.rows]
        return Scoring(targets, self.request.prompt_logprobs or 0) if targets else None

    def take(self, chunk: ScheduledChunk, result: SequenceResult) -> Delta | None:
        """Applies a step's result. Returns nothing while the prompt is still being computed.

        If the sequence now awaits a mask, the delta is unfinished until `follow` returns it.
        """
        request, sequence = self.request, self.sequence
        if not result.finite:
            cause = "the model's output is not finite; its weights may be damaged"
            return Delta(request.id, error=EngineError(cause))
        # After a preemption a chunk may cover rows that have been scored already.
        self._scores += result.scores[len(self._scores) - chunk.start :]
        if sequence.remaining:
            return None

        delta = Delta(request.id, result.token, cached_tokens=sequence.cached_tokens)
        delta.logprobs = result.logprobs
        if sequence.scores_prompt and len(sequence.tokens) == sequence.prompt_len:
            delta.prompt_logprobs = self._scores
        if result.token is not None:
            sequence.tokens.append(result.token)

        if result.token in request.stop_token_ids:
            delta.text, delta.finish_reason = self._text.flush(), "stop"
            return delta
        if request.matcher and result.token is not None:
            self._held, sequence.awaits_mask = delta, True
            return delta
        return self._write(delta, is_complete=False)

    def follow(self, place: GrammarMask) -> Delta | None:
        """Takes the mask that the sequence awaits. Returns nothing if it has only just resumed."""
        delta, self._held = self._held, None
        self._allowed, self.sequence.awaits_mask = place.allowed, False
        return delta and self._write(delta, is_complete=place.is_complete)

    def note_lost_step(self) -> EngineError | None:
        self._losses[self.sequence.reached] += 1
        if self._losses[self.sequence.reached] < MOST_LOST_STEPS:
            return None
        return EngineError(f"{MOST_LOST_STEPS} stages died at one place in this request")

    def abort(self) -> Delta:
        return Delta(
            self.request.id,
            text=self._text.flush(),
            cached_tokens=self.sequence.cached_tokens,
            finish_reason="abort",
        )

    def _write(self, delta: Delta, *, is_complete: bool) -> Delta:
        request, sequence = self.request, self.sequence
        if delta.token is not None:
            delta.text = self._text.add(delta.token)
        self._follow_budget()
        if is_complete or len(sequence.tokens) - sequence.prompt_len == request.max_tokens:
            delta.text += self._text.flush()
            delta.finish_reason = "stop" if is_complete else "length"
        if self._text.stopped:
            delta.finish_reason, delta.stop_string = "stop", self._text.stopped
        return delta

    def _follow_budget(self) -> None:
        """The budget keeps its own place, since a lifted request reuses it."""
        if budget := self.request.thinking_budget:
            budget.follow(self.sequence.tokens, self.sequence.prompt_len)
