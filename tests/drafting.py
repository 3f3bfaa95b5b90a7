"""Gives an engine a drafter that a test controls, and collects its replies."""

from dataclasses import replace
from types import SimpleNamespace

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
    """Steps verify all that fits of each draft from `guess(request, tokens, limit)`, however many
    were wrong. Call it while the engine has no requests."""
    drafters = [ScriptedDrafter(guess)]
    core.speculator = Speculator(core.scheduler, core._tokenizer.num_tokens, drafters)
    core.speculator.acceptance.record = lambda *_: None
    make_rows_free(core)


def make_rows_free(core):
    """The policy then verifies any draft with a chance, whatever this machine's timings are."""
    core.scheduler.drafts._cost = SimpleNamespace(predict=lambda shape: 1e-9)


def replies(loaded, prompt, params):
    """Each choice's deltas, by its seed."""
    requests = loaded.input_processor.requests(prompt, params, Urgency())
    found = {request.id: [] for request in requests}
    loaded.core.add(requests)
    while loaded.core.has_work:
        for delta in loaded.core.step():
            found[delta.request_id].append(replace(delta, request_id="", cached_tokens=0))
    return {request.sampling.seed: found[request.id] for request in requests}
