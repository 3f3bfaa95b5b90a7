"""One request inside an engine: what it asks of each step, and what it makes of the output."""

import time
from array import array
from collections import Counter

from headway.backends.interface import SampleRequest, Scoring, SequenceOutput
from headway.backends.sampling import TokenLogprobs
from headway.checkpoints import Tokenizer
from headway.engine.detokenizer import Detokenizer
from headway.engine.grammars.messages import GrammarMask
from headway.engine.line_limits import LineLimiter
from headway.engine.messages import Delta, Request
from headway.exceptions import EngineError
from headway.scheduling.tokens.sequence import Sequence
from headway.scheduling.tokens.steps import ScheduledChunk

MAX_LOST_STEPS = 5
"""A request fails once this many stages have died at one position in it, as their likely cause."""


class RequestState:
    """Turns a request's sampled tokens into deltas, and decides where its reply ends."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.request = request
        self.sequence = Sequence(
            request.id,
            list(request.prompt),
            request.urgency,
            scores_prompt=request.prompt_logprobs is not None and not request.output,
            awaits_mask=bool(request.matcher and request.output),
            hints=request.hints,
        )
        self.sequence.tokens += request.output
        self._text = Detokenizer(
            tokenizer,
            request.stop,
            continues_text=request.continues_text,
            chat=request.chat,
        )
        self._lines = LineLimiter(request.line_limits) if request.line_limits else None
        for token in request.output:
            text = self._text.add(token)
            if self._lines:
                self._lines.cut(text, None)
        self._update_thinking_budget()
        self._allowed = request.matcher.allowed if request.matcher else None
        self._allowed_after_drafts: tuple[bytes, ...] = ()
        self._held: Delta | None = None  # until the grammar says whether its token ends the reply
        self._scores: list[TokenLogprobs] = []  # for the prompt's tokens from the second on
        self._lost_steps = Counter[int]()  # by position

    @property
    def output(self) -> list[int]:
        """The tokens that the caller has been given."""
        tokens = self.sequence.tokens
        return tokens[self.sequence.prompt_len : len(tokens) - (self._held is not None)]

    def samples(self, chunk: ScheduledChunk) -> list[SampleRequest]:
        """Each is what would be asked in a step without drafts, if those before it are right."""
        request, tokens = self.request, self.sequence.tokens
        if not (chunk.ends_sequence and request.max_tokens):
            return []
        # The tokens would be most of a message to a stage, so a range stands in where it can. Each
        # draft has a copy of them, and an array is far quicker to copy and to read than a list.
        sampling, first = request.sampling, len(tokens)
        history: array[int] | range = range(first + len(chunk.drafts))
        if sampling.adjusts_logits:
            history = array("i", tokens) + array("i", chunk.drafts)
        allowed = self._allowed
        if request.thinking_budget:
            allowed = request.thinking_budget.narrow(allowed)
        prompt_len, logprobs = len(request.prompt), request.logprobs
        samples = [SampleRequest(sampling, history[:first], prompt_len, logprobs, allowed)]
        for index in range(len(chunk.drafts)):
            allowed = self._allowed_after_drafts[index] if request.matcher else None
            own = history[: first + index + 1]
            samples.append(SampleRequest(sampling, own, prompt_len, logprobs, allowed))
        return samples

    def scoring(self, chunk: ScheduledChunk) -> Scoring | None:
        if not self.sequence.scores_prompt or len(self._scores) == self.sequence.prompt_len - 1:
            return None
        targets = self.request.prompt[chunk.start + 1 : chunk.start + 1 + chunk.rows]
        return Scoring(targets, self.request.prompt_logprobs or 0) if targets else None

    def apply_output(self, chunk: ScheduledChunk, output: SequenceOutput) -> list[Delta]:
        """Appends a step's tokens, up to the first that differs from its draft or ends the reply.

        If the sequence then awaits a mask, the last delta is unfinished: `apply_mask` returns it.
        """
        request, sequence = self.request, self.sequence
        if not (output.finite or chunk.drafts):
            return [self._not_finite()]
        if output.scores:  # after a preemption a chunk may cover rows that have been scored already
            self._scores += output.scores[len(self._scores) - chunk.start :]
        if not chunk.ends_sequence:
            return []
        if not request.max_tokens:
            return [self._finish_delta(self._new_delta(None))]

        deltas, sequence.drafts, sequence.draft_chances = [], (), ()
        for index, token in enumerate(output.tokens):
            deltas.append(delta := self._new_delta(token))
            if output.logprobs:
                delta.logprobs = output.logprobs[index]
            sequence.tokens.append(token)
            if token in request.stop_token_ids:
                delta.text, delta.finish_reason = self._text.flush(), "stop"
                delta.stop_string = self._text.stopped
                return deltas

            is_drafted = index < len(chunk.drafts) and token == chunk.drafts[index]
            if request.matcher and not is_drafted:
                self._held, sequence.awaits_mask = delta, True
                return deltas
            if request.matcher:
                self._allowed = self._allowed_after_drafts[index]
            self._finish_delta(delta)
            if not is_drafted or delta.is_last or self._is_token_forced():
                return deltas
        return [*deltas, self._not_finite()]

    def apply_mask(self, mask: GrammarMask) -> Delta | None:
        """Takes the mask that the sequence awaits, and returns the delta that waited for it."""
        delta, self._held = self._held, None
        self._allowed = mask.allowed
        self._allowed_after_drafts = tuple(draft.allowed for draft in mask.drafts)
        sequence, count = self.sequence, len(mask.drafts)
        sequence.awaits_mask = False
        sequence.drafts = sequence.drafts[:count]
        sequence.draft_chances = sequence.draft_chances[:count]
        return delta and self._finish_delta(delta, is_complete=mask.is_complete)

    def count_lost_step(self) -> EngineError | None:
        self._lost_steps[self.sequence.max_computed] += 1
        if self._lost_steps[self.sequence.max_computed] < MAX_LOST_STEPS:
            return None
        return EngineError(f"{MAX_LOST_STEPS} stages died at one place in this request")

    def abort(self) -> Delta:
        text, cached = self._text.flush(), self.sequence.cached_tokens
        return Delta(self.request.id, text=text, cached_tokens=cached, finish_reason="abort")

    def _new_delta(self, token: int | None) -> Delta:
        sequence = self.sequence
        delta = Delta(sequence.id, token, cached_tokens=sequence.cached_tokens)
        if sequence.scores_prompt and len(sequence.tokens) == sequence.prompt_len:
            delta.prompt_logprobs = self._scores
        return delta

    def _finish_delta(self, delta: Delta, *, is_complete: bool = False) -> Delta:
        """Gives the delta of the sequence's last token its text, and its reason if it ends."""
        request, sequence = self.request, self.sequence
        if delta.token is not None:
            delta.text = self._text.add(delta.token)
        self._update_thinking_budget()
        if is_complete or len(sequence.tokens) - sequence.prompt_len == request.max_tokens:
            delta.text += self._text.flush()
            delta.finish_reason = "stop" if is_complete else "length"
        if self._text.stopped:
            delta.finish_reason, delta.stop_string = "stop", self._text.stopped
        if self._lines:
            delta.text = self._lines.cut(delta.text, time.monotonic())
            if self._lines.is_reached:
                delta.finish_reason, delta.stop_string = "length", None
        return delta

    def _not_finite(self) -> Delta:
        cause = "the model's output is not finite; its weights may be damaged"
        return Delta(self.request.id, error=EngineError(cause))

    def _is_token_forced(self) -> bool:
        """Whether the thinking budget narrows the next token's mask. A draft's row missed that."""
        budget = self.request.thinking_budget
        return budget is not None and budget.narrow(self._allowed) != self._allowed

    def _update_thinking_budget(self) -> None:
        """The budget tracks its own position, since a request that restarts reuses it."""
        if budget := self.request.thinking_budget:
            budget.follow(self.sequence.tokens, self.sequence.prompt_len)
