"""Gives an engine a drafter that a test controls."""

from headway.engine.speculation.speculator import Speculator
from headway.scheduling.tokens.drafts import Draft


class ScriptedDrafter:
    def __init__(self, guess):
        self._guess = guess

    def propose(self, request, sequence, limit):
        tokens = list(self._guess(request, sequence.tokens, limit))
        return Draft("script", tokens, [1.0] * len(tokens))

    def forget(self, sequence):
        pass


def draft_with(core, guess):
    """Every draft from `guess(request, tokens, limit)` counts as certain, however many were wrong,
    so that steps verify them. Call it while the engine has no requests."""
    core.speculator = Speculator(core._tokenizer.num_tokens, [ScriptedDrafter(guess)])
    core.speculator.acceptance.record = lambda *_: None
