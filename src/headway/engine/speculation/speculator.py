"""Gathers each sequence's drafts from all sources, and keeps the most promising."""

from collections.abc import Callable, Iterable
from itertools import takewhile

from headway.backends.interface import DraftRequest, SequenceOutput
from headway.engine.messages import Request
from headway.engine.speculation.draft_head import HeadDrafter
from headway.engine.speculation.interface import Drafter, StepwiseDrafter
from headway.scheduling.tokens.drafts import Acceptance, Draft
from headway.scheduling.tokens.sequence import Sequence
from headway.scheduling.tokens.steps import ScheduledStep


class Speculator:
    """Sets `Sequence.drafts`, of which the scheduler verifies as many as pay."""

    def __init__(
        self,
        num_tokens: int,
        drafters: Iterable[Drafter] = (),
        stepwise: StepwiseDrafter | None = None,
        head: HeadDrafter | None = None,
    ) -> None:
        self.drafters = list(drafters)
        self.acceptance = Acceptance()
        self._stepwise = stepwise
        self._num_tokens = num_tokens
        self.head = head
        self._requests: dict[Sequence, Request] = {}
        self._undrafted: dict[Sequence, None] = {}

    def add(self, request: Request, sequence: Sequence) -> None:
        self._requests[sequence] = request
        if self._stepwise:
            self._stepwise.add(request, sequence)

    def forget(self, sequence: Sequence) -> None:
        self._requests.pop(sequence, None)
        self._undrafted.pop(sequence, None)
        for drafter in filter(None, [*self.drafters, self._stepwise]):
            drafter.forget(sequence)

    def limit(self, sequence: Sequence) -> int:
        """The most drafts that the reply has room for."""
        request = self._requests[sequence]
        return sequence.prompt_len + request.max_tokens - len(sequence.tokens) - 1

    def stepped(self, sequence: Sequence, output: SequenceOutput) -> None:
        """A step has given the sequence new tokens. Asks the sources that cost nothing."""
        request, limit = self._requests[sequence], self.limit(sequence)
        if limit <= 0 or (request.matcher and not sequence.awaits_mask):
            return
        for drafter in self.drafters:
            if draft := drafter.propose(request, sequence, limit):
                self.offer(sequence, draft)
        if output.drafts:
            self.offer(sequence, Draft("head", output.drafts, output.draft_probabilities))
        self._undrafted[sequence] = None

    def offer(self, sequence: Sequence, draft: Draft) -> None:
        """The draft replaces the sequence's own if it promises more tokens."""
        known = takewhile(lambda token: 0 <= token < self._num_tokens, draft.tokens)
        draft.truncate(min(sum(1 for _ in known), self.limit(sequence)))
        if sum(self.acceptance.chances(sequence, draft)) > sum(sequence.draft_chances):
            self.adopt(sequence, draft)

    def adopt(self, sequence: Sequence, draft: Draft) -> None:
        """The draft replaces the sequence's own, whatever it promises."""
        sequence.drafts = tuple(draft.tokens)
        sequence.draft_chances = self.acceptance.chances(sequence, draft)

    def draft_stepwise(self, is_interrupted: Callable[[], bool]) -> None:
        if not self._stepwise:
            return
        source = self._stepwise.source
        drafts = {s: Draft(source) for s in self._undrafted if sum(s.draft_chances) < 2}
        self._undrafted.clear()
        for length in range(4):
            growing = {s: d for s, d in drafts.items() if len(d.tokens) == length < self.limit(s)}
            if not growing or is_interrupted():
                break
            self._stepwise.extend(growing)
        for sequence, draft in drafts.items():
            self.offer(sequence, draft)

    def draft_requests(self, step: ScheduledStep) -> list[DraftRequest | None]:
        """The head's drafts follow all that the step may commit, and must fit in the reply."""
        if not self.head:
            return []
        budgets = {
            chunk.sequence: (min(2, self.limit(chunk.sequence) - len(chunk.drafts) - 1), 0.0)
            for chunk in step.chunks
            if chunk.ends_sequence
        }
        return self.head.requests(step, budgets)
