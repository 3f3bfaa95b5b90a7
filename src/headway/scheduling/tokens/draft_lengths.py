"""Weighs the tokens that drafts are expected to give against the time that they take.

The aim is the highest geometric mean of the speeds of a class's streams, which is proportional
fairness. For one stream, or streams alike, that is the most tokens a second. One stream among n
lengthens their step by at most n / (n - 1), however good its drafts are.

A *gain* is the logarithm of a speed-up, summed over streams.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from heapq import merge
from math import exp, log
from operator import itemgetter
from typing import NamedTuple

from headway.scheduling.tokens.cost import CostModel, StepShape
from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.sequence import Sequence
from headway.urgency import PriorityClass

MAX_SAMPLES = {PriorityClass.INTERACTIVE: 128, PriorityClass.NORMAL: 64, PriorityClass.BULK: 24}
"""Drafts fill a step up to this many sampled rows. A better class waits for those, since the
output head cannot pause."""
LEAST_SPEEDUP = 1.05
"""Drafts that promise less are as likely to lose. A step's predicted time is off by about this
much, and leaves out the drafts' Python and masks."""
LEAST_SHARE = 0.01
"""A draft ends where one more token would add less than this share to the tokens expected."""
MAX_PASSES = 8
"""The most tokens in a draft that takes a pass through a model for each."""


class DraftBounds(NamedTuple):
    """What a step might verify of one sequence's draft, so that no more is worth preparing."""

    most: int
    least_share: float
    """To pay for its row, one more draft must add this share to the sequence's expected tokens."""


NO_DRAFTS = DraftBounds(0, 1.0)


class Forecast(NamedTuple):
    """What a source that takes time for each token is expected to be worth to a batch."""

    length: int = 0
    """The best number of tokens for each sequence."""
    least_chance: float = 1.0
    """A draft that is less likely than this to be accepted whole is not worth another pass."""
    saving: float = 0.0
    """The seconds saved for each token that a sequence with such drafts generates."""


class DraftPlanner:
    """Every `shape` here is that of a step of one class's decodes, without drafts."""

    def __init__(self, capacity: BackendCapacity, cost: CostModel) -> None:
        self._capacity = capacity
        self._cost = cost

    def room(self, priority_class: PriorityClass, decodes: int, others: int = 0) -> int:
        """How many drafts a step may have, if `others` sequences may need a row too."""
        capacity = self._capacity
        rows = min(capacity.max_step_samples, capacity.max_step_rows) - others
        room = max(0, min(rows, MAX_SAMPLES[priority_class]) - decodes)
        return min(room, capacity.spare_slots) if capacity.num_state_slots else room

    def choose(
        self, shape: StepShape, sequences: list[Sequence], streams: int, room: int, seconds: float
    ) -> Counter[int]:
        """How many drafts to verify, by the index of the sequence, with the most promising first.

        The step may take `seconds`, and holds up `streams` streams. With experts a row's cost falls
        as rows are added, so this looks past the first that loses.
        """
        predict = self._cost.predict
        plain, gain = predict(shape), 0.0
        best_gain, best_count = streams * log(LEAST_SPEEDUP), 0
        offers = [_gains(index, each) for index, each in enumerate(sequences) if each.drafts]
        order: list[int] = []
        for more, index, position in merge(*offers, key=itemgetter(0), reverse=True):
            shape = shape.plus_drafts(position, 1)
            if len(order) == room or (longer := predict(shape)) > seconds:
                break
            order.append(index)
            gain += more
            if (net := gain - streams * log(longer / plain)) > best_gain:
                best_gain, best_count = net, len(order)
        return Counter(order[:best_count])

    def bounds(self, priority_class: PriorityClass, batch: Collection[Sequence]) -> DraftBounds:
        """For each sequence of the batch. It may have up to twice an equal share of the room."""
        streams = len(batch)
        if not (streams and (room := self.room(priority_class, streams))):
            return NO_DRAFTS
        shape, most = _decodes(batch), min(room, -(-2 * room // streams))
        plain = self._cost.predict(shape)
        # The last row of a long draft lengthens its step by less than the mean row does.
        mean = log(self._seconds(shape, room) / plain) / room
        loss = streams * min(log(self._seconds(shape, 1) / plain), mean / 2)
        least_share = max(exp(min(loss, 1)) - 1, LEAST_SHARE)
        return DraftBounds(most, least_share) if least_share < 1 else NO_DRAFTS

    def forecast(
        self, batch: Collection[Sequence], rates: Collection[float], seconds: float
    ) -> Forecast:
        """For a source whose passes take `seconds`. `rates` has the share of its tokens that are
        right for each sequence that it would draft for."""
        streams, drafting = len(batch), len(rates)
        room = self.room(next(iter(batch)).urgency.priority_class, streams)
        shape, rate = _decodes(batch), sum(rates) / drafting
        plain, best, forecast = self._cost.predict(shape), streams * log(LEAST_SPEEDUP), Forecast()
        expected = 1.0
        for count in range(1, min(MAX_PASSES, room // drafting) + 1):
            expected += rate**count
            total = self._seconds(shape, count * drafting) + count * seconds
            if (gain := drafting * log(expected) - streams * log(total / plain)) > best:
                loss = streams * (total - plain) / (total * count * drafting)
                saving = plain * (1 - exp(-gain / streams)) / drafting
                best, forecast = gain, Forecast(count, loss * expected / rate, saving)
        return forecast

    def worth_extending(
        self,
        batch: Collection[Sequence],
        chances: Mapping[Sequence, tuple[float, ...]],
        spent: float,
        seconds: float,
    ) -> list[Sequence]:
        """The sequences for which a drafter should make one more pass, of `seconds`.

        `chances` are those that their drafts would then have. Earlier passes have taken `spent`.
        """
        streams, shape = len(batch), _decodes(batch)
        rows = sum(len(chances.get(each, each.drafts)) for each in batch) - len(chances)
        before, after = (self._seconds(shape, rows + more) for more in (0, len(chances)))
        per_second = streams / (before + spent + seconds)
        row_loss = per_second * (after - before) / len(chances)
        gains = {
            sequence: log((1 + sum(own)) / (1 + sum(own[:-1]))) - row_loss
            for sequence, own in chances.items()
        }
        worthy = [sequence for sequence, gain in gains.items() if gain > 0]
        return worthy if sum(map(gains.__getitem__, worthy)) > per_second * seconds else []

    def _seconds(self, shape: StepShape, drafts: int) -> float:
        """With drafts at the sequences' mean position."""
        pairs = shape.pairs + drafts * shape.context // shape.sequences
        rows, samples = shape.rows + drafts, shape.samples + drafts
        return self._cost.predict(StepShape(rows, samples, shape.context, pairs, shape.sequences))


def _decodes(sequences: Collection[Sequence]) -> StepShape:
    return StepShape.of_decodes(len(sequences), sum(len(each.tokens) for each in sequences))


def _gains(index: int, sequence: Sequence) -> Iterator[tuple[float, int, int]]:
    """Each draft's gain, which is less than that of the one before, and where the draft belongs."""
    expected = 1.0
    for position, chance in enumerate(sequence.draft_chances, len(sequence.tokens)):
        yield log(1 + chance / expected), index, position
        expected += chance
