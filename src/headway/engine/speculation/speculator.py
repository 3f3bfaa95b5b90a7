"""Gathers each sequence's drafts from all sources, and keeps the most promising."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import compress

from headway.backends.interface import DraftRequest, SequenceOutput
from headway.engine.messages import Request
from headway.engine.pipeline import StepOutput
from headway.engine.speculation.draft_head import HeadDrafter
from headway.engine.speculation.interface import Drafter, StepwiseDrafter
from headway.scheduling.tokens.draft_lengths import MAX_PASSES, NO_DRAFTS, DraftBounds, Forecast
from headway.scheduling.tokens.drafts import Acceptance, Draft
from headway.scheduling.tokens.scheduler import TokenScheduler
from headway.scheduling.tokens.sequence import Sequence
from headway.scheduling.tokens.steps import ScheduledChunk, ScheduledStep

STRONG_DRAFT = 1.5
"""A free draft that promises this many tokens is used without asking a draft model."""
LASTING_DRAFT = 8
"""One that promises this many will probably go on in the next step, so the head is not asked."""
SEARCH_PERIOD = 32
"""Where rows are so dear that only a certain draft would pay, a sequence without drafts looks for
one once in this many steps. The period falls in proportion to the price of a row."""


@dataclass(slots=True)
class _DraftState:
    """What is kept of one sequence from step to step."""

    request: Request
    position: int
    """The sequence's length after its last step, where its drafts begin."""
    bounds: DraftBounds = NO_DRAFTS
    offers: list[Draft] = field(default_factory=list)
    """Every source's draft, adopted or not. The next tokens score them all."""
    source: str = ""
    """Of the draft that was last adopted."""


class Speculator:
    """Sets `Sequence.drafts`, of which the scheduler verifies as many as pay.

    Only the leading class gets drafts, since preparing one is work too. The sources are
    `drafters`, which cost next to nothing; `stepwise`, a draft model; the model's own `head`; and
    grammars, through `adopt`.
    """

    def __init__(
        self,
        scheduler: TokenScheduler,
        num_tokens: int,
        drafters: Iterable[Drafter] = (),
        stepwise: StepwiseDrafter | None = None,
        head: HeadDrafter | None = None,
    ) -> None:
        self.acceptance = Acceptance()
        self.stepwise = stepwise
        self.head = head
        self.undrafted = set[Sequence]()
        """The sequences that the next `draft_stepwise` will consider."""
        self._drafters = list(drafters)
        self._scheduler = scheduler
        self._num_tokens = num_tokens
        self._states: dict[Sequence, _DraftState] = {}

    def add(self, request: Request, sequence: Sequence) -> None:
        self._states[sequence] = _DraftState(request, len(sequence.tokens))
        if self.stepwise:
            self.stepwise.add(request, sequence)

    def forget(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)
        self.undrafted.discard(sequence)
        self.acceptance.forget(sequence)
        for drafter in self._drafters:
            drafter.forget(sequence)
        if self.stepwise:
            self.stepwise.forget(sequence)

    def bounds(self, sequence: Sequence) -> DraftBounds:
        return self._states[sequence].bounds

    def stepped(self, step: ScheduledStep, output: StepOutput, going_on: Iterable[bool]) -> None:
        """Scores the last drafts, and asks the sources that cost nothing for the next.

        `going_on` says of each chunk whether it gave tokens to a reply that has not ended.
        """
        if self.head:
            self.head.stepped(output)
        chunks = list(compress(zip(step.chunks, step.indices, strict=True), going_on))
        best = self._scheduler.best_class
        leaders = {c.sequence for c, _ in chunks if c.sequence.urgency.priority_class is best}
        bounds = self._scheduler.drafts.bounds(best, leaders)
        for (sequence, _, _, drafts), index in chunks:
            state = self._states[sequence]
            for draft in state.offers:
                self.acceptance.record(sequence, draft, sequence.tokens[state.position :])
            state.position, state.offers, state.bounds = len(sequence.tokens), [], NO_DRAFTS
            # Under a grammar a draft needs masks, which are asked for only with the sequence's own.
            has_masks = sequence.awaits_mask or not state.request.matcher
            if bounds.most and has_masks and sequence in leaders:
                room = self._room_in_reply(sequence)
                state.bounds = bounds if room >= bounds.most else bounds._replace(most=room)
                if room:
                    self._propose(sequence, output.results[index], had_drafts=bool(drafts))

    def adopt(self, sequence: Sequence, draft: Draft) -> None:
        """The draft replaces the sequence's own, whatever it promises."""
        sequence.drafts = sequence.draft_chances = ()
        self._offer(sequence, draft)

    def draft_stepwise(self, is_interrupted: Callable[[], bool]) -> None:
        """Lets the source that takes time draft for the next step, while another pass pays."""
        if not (self.undrafted and (drafter := self.stepwise)):
            return
        batch = self._scheduler.next_decodes()
        weak = [s for s in batch if s in self.undrafted and sum(s.draft_chances) < STRONG_DRAFT]
        self.undrafted.clear()
        if not weak or is_interrupted():
            return
        drafts = {sequence: Draft(drafter.source) for sequence in weak}
        forecast = self._forecast(drafter.source, batch, weak, drafter.seconds(drafts))
        try:
            drafter.catch_up(weak, forecast.saving)
            if forecast.length:
                self._extend(drafter, batch, drafts, is_interrupted)
        finally:
            drafter.end_round()

    def draft_requests(self, step: ScheduledStep) -> list[DraftRequest | None]:
        """What the step is to ask of the model's draft head, for the step after it."""
        if not self.head or step.is_starvation_step:
            return []
        best, head = step.priority_class, self.head
        leaders = [chunk for chunk in step.chunks if chunk.sequence.urgency.priority_class is best]
        rooms = {c.sequence: room for c in leaders if (room := self._room_for_head(c)) > 0}
        if not (rooms and all(chunk.ends_sequence for chunk in leaders)):
            return []
        batch = [chunk.sequence for chunk in leaders]
        length, least_chance, _ = self._forecast(head.source, batch, rooms, head.seconds_per_pass)
        budgets = {sequence: (min(length, room), least_chance) for sequence, room in rooms.items()}
        return head.requests(step, budgets) if length else []

    def _room_for_head(self, chunk: ScheduledChunk) -> int:
        """The head's drafts follow all that the step may commit, and must fit in the reply."""
        sequence = chunk.sequence
        is_own = self._states[sequence].source == HeadDrafter.source
        if sum(sequence.draft_chances) >= LASTING_DRAFT and not is_own:
            return 0
        return self._room_in_reply(sequence) - len(chunk.drafts) - 1

    def _forecast(
        self,
        source: str,
        batch: Collection[Sequence],
        drafting: Collection[Sequence],
        seconds: float,
    ) -> Forecast:
        """Whether a source with passes of `seconds` should draft for some of the batch."""
        rates = [self.acceptance.rate(sequence, source) for sequence in drafting]
        forecast = self._scheduler.drafts.forecast(batch, rates, seconds)
        if not forecast.length:
            for sequence in drafting:
                self.acceptance.skip(sequence, source)
        return forecast

    def _room_in_reply(self, sequence: Sequence) -> int:
        """For drafts: a step gives one token more than it accepts. Under a grammar, a reply that is
        full already goes on until its mask says why it ends."""
        given = len(sequence.tokens) - sequence.prompt_len
        return max(0, self._states[sequence].request.max_tokens - given - 1)

    def _propose(self, sequence: Sequence, output: SequenceOutput, *, had_drafts: bool) -> None:
        state = self._states[sequence]
        most, least_share = state.bounds
        if had_drafts or state.position % max(1, int(SEARCH_PERIOD * least_share)) == 0:
            for drafter in self._drafters:
                if draft := drafter.propose(state.request, sequence, most):
                    self._offer(sequence, draft)
        if output.drafts:
            draft = Draft(HeadDrafter.source, output.drafts, output.draft_probabilities)
            self._offer(sequence, draft)
        # Under a grammar a token waits for the drafts after it, and a first token must not.
        is_first_token = len(sequence.tokens) == sequence.prompt_len + 1
        if self.stepwise and not is_first_token:
            self.undrafted.add(sequence)

    def _offer(self, sequence: Sequence, draft: Draft) -> None:
        """Adopts the draft if it promises more tokens than the sequence's own."""
        state = self._states[sequence]
        state.offers.append(draft)
        chances = self.acceptance.chances(sequence, draft, state.bounds.least_share)
        tokens = draft.tokens[: min(len(chances), state.bounds.most)]
        count = next(
            (n for n, id in enumerate(tokens) if not 0 <= id < self._num_tokens), len(tokens)
        )
        if sum(chances[:count]) > sum(sequence.draft_chances):
            sequence.drafts, sequence.draft_chances = tuple(tokens[:count]), chances[:count]
            state.source = draft.source

    def _extend(
        self,
        drafter: StepwiseDrafter,
        batch: list[Sequence],
        drafts: dict[Sequence, Draft],
        is_interrupted: Callable[[], bool],
    ) -> None:
        """Adds a token to the drafts while another pass pays, and then offers them."""
        growing, spent = {s: draft for s, draft in drafts.items() if drafter.is_ready(s)}, 0.0
        for length in range(1, MAX_PASSES + 1):
            if not growing or is_interrupted():
                break
            spent += drafter.seconds(growing)
            drafter.extend(growing)
            growing = {
                sequence: draft
                for sequence, draft in growing.items()
                if len(draft.tokens) == length < self.bounds(sequence).most
            }
            if growing:
                growing = self._worth_extending(batch, growing, spent, drafter.seconds(growing))
        for sequence, draft in drafts.items():
            self._offer(sequence, draft)

    def _worth_extending(
        self, batch: list[Sequence], drafts: dict[Sequence, Draft], spent: float, seconds: float
    ) -> dict[Sequence, Draft]:
        extended = {}
        for sequence, draft in drafts.items():
            chances = self.acceptance.chances(sequence, draft)
            extended[sequence] = (
                *chances,
                chances[-1] * self.acceptance.rate(sequence, draft.source),
            )
        worthy = self._scheduler.drafts.worth_extending(batch, extended, spent, seconds)
        return {sequence: drafts[sequence] for sequence in worthy}
