"""The engine's side of a model's own draft head, which guesses at the end of the model's step."""

from collections import deque
from collections.abc import Mapping
from statistics import median_low

from headway.backends.interface import DraftRequest
from headway.engine.pipeline import StepOutput
from headway.scheduling.tokens.kv_cache import KVCacheManager
from headway.scheduling.tokens.sequence import Sequence
from headway.scheduling.tokens.steps import ScheduledStep

RECENT_TOKENS = 256
RARE_TOKENS = 2
"""The head scores enough ids to cover all but this many of a reply's last `RECENT_TOKENS`."""
MIN_SCORED_TOKENS = 65_536
STALE_STEPS = 256
"""After this many steps without a pass its timings are forgotten. If stalls have made the head seem
too slow to use, nothing else would correct that."""


def ids_to_score(sequence: Sequence) -> int:
    """A bound on the ids that are likely to come next.

    Scoring a large vocabulary is most of a draft's cost. BPE gives low ids to common tokens, but
    which ones are common depends on the language, so the bound follows the reply's own text.
    """
    tokens = sequence.tokens
    recent = sorted(tokens[max(sequence.prompt_len, len(tokens) - RECENT_TOKENS) :]) or [0]
    rare = RARE_TOKENS * len(recent) // RECENT_TOKENS
    return max(MIN_SCORED_TOKENS, recent[-1 - rare] + 1)


class HeadDrafter:
    """Asks steps for drafts, and times the passes that make them."""

    source = "head"

    def __init__(self, cache: KVCacheManager) -> None:
        self._cache = cache
        self._timings = deque[float](maxlen=5)
        self._steps_without_pass = 0

    @property
    def seconds_per_pass(self) -> float:
        """0 if it is not known, so that the head is tried."""
        return median_low(self._timings) if self._timings else 0.0

    def requests(
        self, step: ScheduledStep, budgets: Mapping[Sequence, tuple[int, float]]
    ) -> list[DraftRequest | None]:
        """`budgets` has the most drafts for a sequence, and the least chance that is worth another.
        This adds to the sequences' pages, so call it before those are read."""
        requests: list[DraftRequest | None] = []
        for sequence, start, rows, _ in step.chunks:
            most, least = budgets.get(sequence, (0, 0))
            most = self._cache.reserve_positions(sequence, start + rows, most)
            requests.append(DraftRequest(most, least, ids_to_score(sequence)) if most else None)
        return requests

    def stepped(self, output: StepOutput) -> None:
        results = output.results.values()
        if output.draft_seconds and (passes := max(len(result.drafts) for result in results)):
            self._timings.append(output.draft_seconds / passes)
            self._steps_without_pass = 0
            return
        self._steps_without_pass += 1
        if self._steps_without_pass == STALE_STEPS:
            self._timings.clear()
