"""Gathers each sequence's drafts from all sources, and keeps the most promising."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from headway.backends.interface import DraftRequest, SequenceOutput
from headway.engine.messages import Request
from headway.engine.speculation.draft_head import HeadDrafter
from headway.engine.speculation.interface import Drafter, StepwiseDrafter
from headway.scheduling.tokens.draft_lengths import MAX_PASSES, NO_DRAFTS, DraftBounds, Forecast
from headway.scheduling.tokens.drafts import Acceptance, Draft
from headway.scheduling.tokens.scheduler import TokenScheduler
from headway.scheduling.tokens.sequence import Sequence
from headway.scheduling.tokens.steps import ScheduledStep

STRONG = 1.5
"""A free draft that promises this many tokens leaves a model no time to do better."""
LASTING = 8
"""One that promises this many will probably go on in the next step."""


@dataclass(slots=True)
class _Reply:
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

    Only the leading class gets drafts, since preparing one is work too.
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
        self._drafters = list(drafters)
        self._scheduler = scheduler
        self._num_tokens = num_tokens
        self._replies: dict[Sequence, _Reply] = {}
        self._undrafted: dict[Sequence, None] = {}  # those that `stepwise` has yet to consider

    def add(self, request: Request, sequence: Sequence) -> None:
        self._replies[sequence] = _Reply(request, len(sequence.tokens))
        if self.stepwise:
            self.stepwise.add(request, sequence)

    def forget(self, sequence: Sequence) -> None:
        self._replies.pop(sequence, None)
        self._undrafted.pop(sequence, None)
        self.acceptance.forget(sequence)
        for drafter in self._drafters:
            drafter.forget(sequence)
        if self.stepwise:
            self.stepwise.forget(sequence)

    def bounds(self, sequence: Sequence) -> DraftBounds:
        return self._replies[sequence].bounds

    def stepped(self, step: ScheduledStep, outputs: dict[Sequence, SequenceOutput]) -> None:
        """These sequences have new tokens, and go on. Asks the sources that cost nothing."""
        best, bounds = self._scheduler.best_class, NO_DRAFTS
        if step.priority_class is best:
            batch = [sequence for sequence in outputs if sequence.urgency.priority_class is best]
            bounds = self._scheduler.drafts.bounds(best, batch)
        for sequence, output in outputs.items():
            reply = self._replies[sequence]
            for draft in reply.offers:
                self.acceptance.record(sequence, draft, sequence.tokens[reply.position :])
            reply.position, reply.offers = len(sequence.tokens), []
            # Under a grammar a draft needs masks, which are asked for only with the sequence's own.
            lacks_masks = reply.request.matcher and not sequence.awaits_mask
            is_wanted = sequence.urgency.priority_class is best and not lacks_masks
            most = min(bounds.most, self._room_in_reply(sequence)) if is_wanted else 0
            reply.bounds = DraftBounds(most, bounds.least_share)
            if reply.bounds.most:
                self._propose(sequence, reply, output)

    def adopt(self, sequence: Sequence, draft: Draft) -> None:
        """The draft replaces the sequence's own, whatever it promises."""
        self._offer(sequence, draft, must_beat=-1)

    def draft_stepwise(self, is_interrupted: Callable[[], bool]) -> None:
        """Lets the source that takes time draft for the next step, while another pass pays."""
        if not (self._undrafted and (drafter := self.stepwise)):
            return
        batch = self._scheduler.next_decodes()
        weak = [s for s in batch if s in self._undrafted and sum(s.draft_chances) < STRONG]
        self._undrafted.clear()
        if not weak or is_interrupted():
            return
        drafts = {sequence: Draft(drafter.source) for sequence in weak}
        forecast = self._forecast(drafter.source, batch, weak, drafter.seconds(drafts))
        drafter.catch_up(weak, forecast.saving)
        if not forecast.count:
            return
        growing, spent = {s: draft for s, draft in drafts.items() if drafter.is_ready(s)}, 0.0
        for length in range(1, MAX_PASSES + 1):
            if not growing or is_interrupted():
                break
            seconds = drafter.seconds(growing)
            if length > 1:
                chances = {s: self._chances_if_extended(s, draft) for s, draft in growing.items()}
                worthy = self._scheduler.drafts.worth_extending(batch, chances, spent, seconds)
                growing = {sequence: growing[sequence] for sequence in worthy}
            if growing:
                drafter.extend(growing)
            spent += seconds
            growing = {
                s: d for s, d in growing.items() if len(d.tokens) == length < self.bounds(s).most
            }
        for sequence, draft in drafts.items():
            self._offer(sequence, draft, must_beat=sum(sequence.draft_chances))

    def draft_requests(self, step: ScheduledStep) -> list[DraftRequest | None]:
        """What the step is to ask of the model's draft head, for the step after it."""
        leaders = [
            c for c in step.chunks if c.sequence.urgency.priority_class is step.priority_class
        ]
        if not self.head or step.is_starvation_step or not all(c.ends_sequence for c in leaders):
            return []
        # The head's drafts follow all that the step may commit, and must fit in the reply.
        rooms = {
            sequence: room
            for sequence, _, _, drafts in leaders
            if (room := self._room_in_reply(sequence) - len(drafts) - 1) > 0
            and (self._replies[sequence].source == "head" or sum(sequence.draft_chances) < LASTING)
        }
        if not rooms:
            return []
        batch = [chunk.sequence for chunk in leaders]
        count, least_chance, _ = self._forecast("head", batch, rooms, self.head.seconds_per_pass)
        budgets = {sequence: (min(count, room), least_chance) for sequence, room in rooms.items()}
        return self.head.requests(step, budgets) if count else []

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
        if not forecast.count:
            for sequence in drafting:
                self.acceptance.skip(sequence, source)
        return forecast

    def _room_in_reply(self, sequence: Sequence) -> int:
        """For drafts: a step gives one token more than it accepts. Under a grammar, a reply that is
        full already goes on until its mask says why it ends."""
        given = len(sequence.tokens) - sequence.prompt_len
        return max(0, self._replies[sequence].request.max_tokens - given - 1)

    def _propose(self, sequence: Sequence, reply: _Reply, output: SequenceOutput) -> None:
        drafts = [
            each.propose(reply.request, sequence, reply.bounds.most) for each in self._drafters
        ]
        if output.drafts:
            drafts.append(Draft("head", output.drafts, output.draft_probabilities))
        for draft in filter(None, drafts):
            self._offer(sequence, draft, must_beat=sum(sequence.draft_chances))
        # With stages or a grammar, a token goes out only after the drafts that follow it.
        is_first_token = len(sequence.tokens) == sequence.prompt_len + 1
        if self.stepwise and not is_first_token:
            self._undrafted[sequence] = None

    def _offer(self, sequence: Sequence, draft: Draft, must_beat: float) -> None:
        """Adopts the draft if it promises more than `must_beat` tokens."""
        reply = self._replies[sequence]
        reply.offers.append(draft)
        chances = self.acceptance.chances(sequence, draft, reply.bounds.least_share)
        tokens = draft.tokens[: min(len(chances), reply.bounds.most)]
        count = next(
            (n for n, id in enumerate(tokens) if not 0 <= id < self._num_tokens), len(tokens)
        )
        if sum(chances[:count]) > must_beat:
            sequence.drafts, sequence.draft_chances = tuple(tokens[:count]), chances[:count]
            reply.source = draft.source

    def _chances_if_extended(self, sequence: Sequence, draft: Draft) -> tuple[float, ...]:
        chances = self.acceptance.chances(sequence, draft)
        return *chances, chances[-1] * self.acceptance.rate(sequence, draft.source)
