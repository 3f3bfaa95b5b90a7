"""Gives an engine a drafter that a test controls, and collects its replies."""

from dataclasses import replace

from headway.engine.speculation.speculator import Speculator
from headway.scheduling.tokens.drafts import Draft
from headway.urgency import Urgency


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


def replies(loaded, prompt, params):
    """Each choice's deltas, by its seed."""
    requests = loaded.input_processor.requests(prompt, params, Urgency())
    found = {request.id: [] for request in requests}
    loaded.core.add(requests)
    while loaded.core.has_work:
        for delta in loaded.core.step():
            found[delta.request_id].append(replace(delta, request_id="", cached_tokens=0))
    return {request.sampling.seed: found[request.id] for request in requests}
